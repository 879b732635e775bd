"""Write small shared libraries. They have valid headers, and no code that could be loaded."""

import struct


def fatbin(*archs):
    """A container as nvcc writes it. An arch is "80" for machine code, and "80+PTX" for PTX."""
    entries = b""
    for arch in archs:
        kind = 1 if arch.endswith("+PTX") else 2
        entries += struct.pack("<HHIQ12xI", kind, 0x101, 64, 8, int(arch.partition("+")[0])).ljust(72, b"\0")
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries


def library(*needed, symbols=(), runpath="", archs=(), padding=b""):
    """`symbols` may hold versions such as GLIBC_2.32 too. `padding` lies between the names and the dynamic segment."""
    strings, offsets = b"\0", {}
    for name in (*symbols, *needed, runpath, ".dynstr", ".dynamic", ".nv_fatbin"):
        offsets[name] = len(strings)
        strings += name.encode() + b"\0"
    strings_at = 64 + 2 * 56
    code = fatbin(*archs) if archs else b""
    code_at = strings_at + len(strings) + len(padding)
    tags = [(1, offsets[name]) for name in needed] + ([(29, offsets[runpath])] if runpath else [])
    tags += [(5, strings_at), (10, len(strings)), (0, 0)]
    dynamic = b"".join(struct.pack("<qQ", *tag) for tag in tags)
    dynamic_at = code_at + len(code)
    sections = [
        (0, 0, 0, 0, 0),
        (offsets[".dynstr"], 3, strings_at, len(strings), 0),
        (offsets[".dynamic"], 6, dynamic_at, len(dynamic), 1),
        (offsets[".nv_fatbin"], 1, code_at, len(code), 0),
    ]
    header = b"\x7fELF\2\1\1".ljust(16, b"\0")
    header += struct.pack("<HHIQQQIHHHHHH", 3, 62, 1, 0, 64, dynamic_at + len(dynamic), 0, 64, 56, 2, 64, 4, 1)
    segments = [(1, 0, strings_at + len(strings)), (2, dynamic_at, len(dynamic))]
    header += b"".join(struct.pack("<IIQQQQQQ", kind, 4, at, at, at, size, size, 8) for kind, at, size in segments)
    table = b"".join(
        struct.pack("<IIQQQQIIQQ", name, kind, 0, at, at, size, link, 0, 1, 0)
        for name, kind, at, size, link in sections
    )
    return header + strings + padding + code + dynamic + table
