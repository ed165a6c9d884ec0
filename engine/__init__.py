"""Movement: plans, history, buckets, transports, and the two ends of a sync."""
