"""Made-up sysfs trees, laid out as Linux lays out PCI devices and RDMA ports."""

from pathlib import Path


def add_device(sysfs, place, socket=0):
    """`place` is the way from a root complex: "pci0000:00/0000:00:01.0/0000:01:00.0"."""
    device = Path(sysfs, "devices", place)
    device.mkdir(parents=True)
    (device / "numa_node").write_text(f"{socket}\n")
    listing = Path(sysfs, "bus/pci/devices")
    listing.mkdir(parents=True, exist_ok=True)
    (listing / device.name).symlink_to(device)
    return device


def add_adapter(sysfs, name, place=None, socket=0, state="4: ACTIVE"):
    """With no `place` it is a software device, which sits on no bus."""
    adapter = Path(sysfs, "class/infiniband", name)
    port = adapter / "ports/1"
    port.mkdir(parents=True)
    (port / "state").write_text(f"{state}\n")
    (port / "link_layer").write_text("InfiniBand\n")
    (port / "rate").write_text("400 Gb/sec (4X NDR)\n")
    if place is not None:
        (adapter / "device").symlink_to(add_device(sysfs, place, socket))
