"""Makes torch a third cheaper to import, in every process that has this folder on its path.

Importing torch leaves some 180,000 objects that live as long as the process. The garbage collector
would walk them again and again, during the import, after it, and at exit. So it pauses for the
import, and what exists by then is put out of its sight. Later objects are collected as usual.
"""

import gc
import sys
from importlib.machinery import PathFinder, SourceFileLoader


class UncollectedLoader(SourceFileLoader):
    def exec_module(self, module):
        gc.disable()
        try:
            super().exec_module(module)
            gc.freeze()
        finally:
            gc.enable()


class TorchFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name) if name == "torch" else None
        if spec:
            spec.loader = UncollectedLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, TorchFinder)
