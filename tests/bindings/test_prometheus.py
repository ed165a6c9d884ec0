from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import sparsesync
from sparsesync.bindings.prometheus import Collector
from support.syncing import TIMEOUT, clone, make_weights, step, sync


def test_a_scrape_shows_the_update_and_keeps_names_as_text():
    trainer, registry, name = make_weights(), CollectorRegistry(), 'odd"} 1\nname'
    with (
        sparsesync.Publisher(trainer) as publisher,
        sparsesync.Subscriber(clone(trainer), publisher.address, name=name) as subscriber,
    ):
        registry.register(Collector(publisher))
        publisher.wait_for_subscribers(1, TIMEOUT)
        changed = step(trainer, 1)
        report = sync(publisher, subscriber)
        families = text_string_to_metric_families(generate_latest(registry).decode())
        samples = {sample.name: sample for family in families for sample in family.samples}
    assert samples["sparsesync_changed"].value == changed
    assert samples["sparsesync_subscriber_wire_bytes"].value == report.wire_bytes[name]
    assert samples["sparsesync_subscriber_ready"].labels["name"] == name
    assert generate_latest(registry) == b""
