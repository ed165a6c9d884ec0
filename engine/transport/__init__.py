"""Transports: they move buckets from a publisher's rank to a subscriber's."""
