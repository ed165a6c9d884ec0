"""Plays seeded schedules against the production state machines.

cd tests && python -m simulation --schedules 100000
cd tests && python -m simulation --replay SEED
"""

import argparse
import sys
import time

from simulation.world import play


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--schedules", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--replay", type=int, metavar="SEED", help="print one schedule's events")
    options = parser.parse_args()
    if options.replay is not None:
        play(options.replay, print)
        return
    messages = 0
    for seed in range(options.first, options.first + options.schedules):
        try:
            messages += play(seed).fabric.messages
        except Exception as error:
            sys.exit(f"{error!r}\nto see how: python -m simulation --replay {seed}")
    print(
        f"{options.schedules} schedules, {messages} messages, no broken promise, "
        f"{time.process_time():.0f} s of CPU"
    )


main()
