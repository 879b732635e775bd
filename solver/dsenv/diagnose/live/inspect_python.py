"""Tell dsenv what an environment's Python sees. The answer is one line of JSON after a marker.

With "torch" as its argument it also imports torch, and loads the library that the next argument names. That may crash
or hang, so dsenv asks in a process of its own.
"""

from __future__ import annotations

import ctypes
import json
import os
import sys
import sysconfig

del sys.path[0]  # dsenv's folder
seen = {
    "version": f"{sys.version_info[0]}.{sys.version_info[1]}",
    "prefix": sys.prefix,
    "path": sys.path,
    "include": sysconfig.get_paths()["include"],
    "environ": dict(os.environ),
}
if sys.argv[1:2] == ["torch"]:
    __import__("torch.utils.cpp_extension")
    with open("/proc/self/maps") as maps:
        seen["libraries"] = sorted({line.split(None, 5)[5].strip() for line in maps if ".so" in line})
    for library in sys.argv[2:]:
        ctypes.CDLL(library)
print("\ndsenv-sees:" + json.dumps(seen))
