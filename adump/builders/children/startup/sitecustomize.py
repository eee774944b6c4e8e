"""On PYTHONPATH while a capture has a framework's hooks, so that each Python child runs it.

Any version of Python may run it, with or without adump.
"""

import os
import sys


def _start() -> None:
    import importlib.util
    from pathlib import Path

    here = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if Path(entry) != here]
    try:
        if not importlib.util.find_spec("adump"):  # use the parent's, and nothing else of its
            spec = importlib.util.spec_from_file_location("adump", here.parents[2] / "__init__.py")
            assert spec is not None
            assert spec.loader is not None
            sys.modules["adump"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["adump"])
        importlib.import_module("adump.builders.children.lineage").join_on_import()
    finally:
        this = sys.modules.pop(__name__)
        if importlib.util.find_spec(__name__):  # the one that this file hides
            importlib.import_module(__name__)
        sys.modules.setdefault(__name__, this)


if (
    __name__ == "sitecustomize"
    and sys.version_info[:2] > (3, 7)
    and os.environ.get("ADUMP_PARENTS")
):
    _start()
