"""verl: importing this module registers the checkpoint engine "sparsesync".

It is what `custom_backend_module` names. Nothing else in the package imports it.
"""

from sparsesync.bindings.frameworks import require

RELEASE = "0.9"

require("verl", RELEASE)

from sparsesync.bindings.verl.engine import Engine  # noqa: E402

__all__ = ["Engine"]
