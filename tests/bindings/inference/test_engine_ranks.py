"""The receivers of a tensor-parallel engine, in real processes, commit together or not at all."""

import functools
import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import sparsesync
from sparsesync.bindings.inference.driver import EngineDriver, connection
from sparsesync.bindings.inference.receiver import EngineWorker, WorkerReceiver
from sparsesync.bindings.inference.requests import Action, Request, WorkerStatus
from sparsesync.bindings.inference.server import Server
from sparsesync.bindings.placement import Placement
from sparsesync.bindings.placement.weights import PlacedWeights
from sparsesync.control.core.member import Version
from sparsesync.control.tasks import Deadline
from support.engines import Experts, bits

TIMEOUT_S = 120


def work(rank, rendezvous):
    """One rank. Each line is a request, the rank that is to fail, and the seed to compare with."""
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    options = {"repack": "permute", "rank": rank, "ranks": 2}
    model = Experts.started(Experts.checkpoint(0), **options)
    cold_start = functools.partial(Experts.cold_start, **options)
    placement = Placement(model, cold_start, checkpoint=Experts.checkpoint(0).get)
    host, world = torch.device("cpu"), dist.group.WORLD
    receiver = WorkerReceiver(
        EngineWorker(model=model, device=host, place=lambda *_: placement, group=world)
    )
    faults, written = [], PlacedWeights.written

    def failing(self, names):
        written(self, names)
        if faults and faults.pop():
            raise MemoryError("no room to repack")

    def relapsing(self, timeout):
        staged = stage(self, timeout)
        return stage(self, timeout) if relapses and relapses.pop() else staged

    relapses, stage = [], sparsesync.Subscriber.stage
    PlacedWeights.written, sparsesync.Subscriber.stage = failing, relapsing
    for line in sys.stdin:
        request, failing_rank, seed = json.loads(line)
        if failing_rank == rank and request["action"] == "resume":
            for parameter in model.parameters():
                parameter.data.zero_()
        elif failing_rank == rank:
            (faults if request["action"] == "commit" else relapses).append(True)
        status = receiver.handle(Request.from_json(request)).to_json()
        exact = bits(model) == bits(Experts.started(Experts.checkpoint(seed), **options))
        print(json.dumps([status, exact]), flush=True)
    receiver.close()


class Piped(Server):
    name, in_flight, is_local = "engine", ("keep",), True

    def __init__(self, workers):
        self._workers = workers

    def exchange(self, request, failing_rank=None, holding=0):
        for worker in self._workers:
            print(json.dumps([request.to_json(), failing_rank, holding]), file=worker.stdin)
            worker.stdin.flush()
        return [json.loads(worker.stdout.readline()) for worker in self._workers]

    def look(self, deadline, wanted, heard):
        return self.send(Request(), deadline)

    def send(self, request, deadline):
        return [WorkerStatus.from_json(status) for status, _ in self.exchange(request)]


def test_ranks_stay_together_when_one_fails_or_starts_over_or_the_source_dies(tmp_path):
    search = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    environment = os.environ | {"PYTHONPATH": search, "GLOO_SOCKET_IFNAME": "lo"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment}
    command = [sys.executable, __file__, str(tmp_path / "rendezvous")]
    workers = [subprocess.Popen([*command, str(rank)], **pipes) for rank in range(2)]

    def ask(action, holding, failing_rank=None, version=0, **fields):
        least = f"{publisher.run}:{version}"
        fields["id"] = secrets.token_hex(8)
        request = Request(action=action, timeout_s=TIMEOUT_S, least=least, **fields)
        answers = Piped(workers).exchange(request, failing_rank, holding)
        assert all(exact and status["whole"] for status, exact in answers), answers
        return [(s["held"].partition(":")[2], "no room" in s["error"]) for s, _ in answers]

    def publish(seed):
        for name, tensor in Experts.checkpoint(seed).items():
            trainer[name].copy_(tensor)
        return publisher.publish()

    def reach(least):
        while not driver.holds(least):
            assert deadline.left_s
            driver.step(least, deadline)
            time.sleep(0.05)

    trainer = Experts.checkpoint(0)
    try:
        with sparsesync.Publisher(trainer, transport="tcp") as publisher:
            ask("connect", 0, source=publisher.address, name="engine", options={"transport": "tcp"})
            ask("stage", 0, version=1)  # Ahead of the publisher.
            update = publish(1)
            assert ask("commit", 1, version=1) == [("1", False)] * 2
            assert update.wait(TIMEOUT_S, quorum=1).committed == ["engine"]

            publish(2)
            ask("stage", 1, version=2)
            assert ask("commit", 1, failing_rank=1, version=2) == [("1", True)] * 2

            ask("stage", 1, version=2)
            publish(3)
            ask("stage", 1, version=3)  # While the ranks are at any point of staging version 2.
            assert ask("commit", 3, version=3) == [("3", False)] * 2

            # One rank starts over after both have voted that they have staged version 4.
            settings = connection(publisher.address, "keep", "keep", (), True, {"transport": "tcp"})
            driver, deadline = EngineDriver(Piped(workers), settings), Deadline(TIMEOUT_S)
            ask("status", 3, failing_rank=0)
            least = Version(publisher.run, publish(4).version)
            reach(least)
            assert ask("status", 4) == [("4", False)] * 2

            # One rank loses its weights, and the same version is synced again.
            session = driver.statuses[0].session
            driver.tell(Action.SUSPEND, deadline)
            Piped(workers).exchange(Request(action="resume", session=session), failing_rank=1)
            driver.step(None, deadline)
            assert not driver.holds(least)
            reach(least)
            assert ask("status", 4) == [("4", False)] * 2

            publish(5).wait(TIMEOUT_S, until="staged")
            while {status.staged[-2:] for status in driver.statuses} != {":5"}:
                assert deadline.left_s
                driver.step(None, deadline)
        assert ask("commit", 5, version=5, session=session) == [("5", False)] * 2

        with sparsesync.Publisher(trainer, transport="tcp") as publisher:
            streaming = {"transport": "tcp", "staging_size": 1}
            ask("connect", 5, source=publisher.address, name="engine", options=streaming)
            publish(6)
            assert ask("commit", 6, version=1) == [("1", False)] * 2
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()


if __name__ == "__main__":
    work(int(sys.argv[2]), sys.argv[1])
