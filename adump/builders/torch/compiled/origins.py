"""Where in this program a compiled graph's nodes come from.

Inductor's cache is keyed by what a graph computes. So the modules and the source lines that it
keeps may be those of another program, or of a file as it was. Only those that hold now are kept.
"""

import linecache
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from msgspec import structs

from adump.builders.torch.compiled.graph import LONGEST_LINE, Graph
from adump.builders.torch.frames import outwards
from adump.model.records import CallSite


def located(
    graph: Graph, modules: Mapping[str, tuple[str, str]], prefix: str, classes: Mapping[str, str]
) -> Graph:
    """`modules` has each node's module, as a path from the compiled function and as a class.

    `prefix` begins the paths inside the module that is running, and `classes` has the class of
    each module by its path. It is empty if none is running.
    """
    files = {frame.f_code.co_filename for frame in outwards()}
    loaded = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    files |= {file for names in loaded if isinstance(file := names.get("__file__"), str)}

    @cache
    def module(path: str, kind: str) -> str:
        names = path.split(".")
        paths = (".".join(filter(None, (prefix, *names[at:]))) for at in range(len(names)))
        return next((p for p in paths if classes.get(p) == kind), "") if classes else path

    def holds(site: CallSite) -> bool:
        text = linecache.getline(site.file, site.line).strip()[:LONGEST_LINE]
        return text == site.code and (site.file in files or not Path(site.file).is_file())

    nodes = [
        structs.replace(
            node,
            module=module(*modules[node.name]) if node.name in modules else "",
            site=node.site if node.site and holds(node.site) else None,
        )
        for node in graph.nodes
    ]
    return structs.replace(graph, nodes=nodes)
