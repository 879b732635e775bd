"""The keys of a lock. Each format has all that the one before has, apart from format 1's `stack.constraints`.

They are spelt out here, and not taken from the classes' fields, so that a new field cannot change the format unseen.
"""

from __future__ import annotations

HEADER = "# Written by `dsenv solve`. Install it with `dsenv create`; change it by solving again."

SECTIONS = ("machines", "inputs", "stack", "added", "faults", "held_back", "conda", "pypi", "direct", "build")
# A lock with named environments also has `environments` and `only`.
TOP_KEYS = ("format", *SECTIONS, "end")
MOST_ENVIRONMENTS = 100

# Under `inputs`, in the order in which they are written. Each is the field of Request with the same name.
INPUT_LISTS = (
    "requirements",
    "editables",
    "constraints",
    "overrides",
    "conda",
    "channels",
    "indexes",
    "pinned_indexes",
    "files",
    "constraint_files",
    "extras",
    "groups",
    "ops",
    "ds_configs",
    "entries",
    "notes",
    "skip_imports",
    "find_links",
    "use_site",
    "accept",
)
INPUT_TEXTS = (
    "python",
    "cuda",
    "gxx",
    "torch_variant",
    "torch_index",
    "cuda_channel",
    "cuda_home",
    "exclude_newer",
    "as_of",
)
INPUT_FLAGS = ("default_sources_only", "no_prebuilt")
INPUT_KEYS = (*INPUT_LISTS, *INPUT_TEXTS, *INPUT_FLAGS)

# Under `stack`, followed by `min_glibc` and `reasons`. Each is the field of Stack with the same name.
STACK_KEYS = (
    "python",
    "torch",
    "torch_index",
    "cuda",
    "cuda_label",
    "cuda_channel",
    "gxx",
    "deepspeed",
    "constraints",
    "evidence",
    "min_driver",
    "torch_archs",
    "arch_list",
    "ops",
)

# Under each requirement of `added`. Each is the field of Added with the same name.
ADDED_KEYS = ("by", "install", "because_of", "rule", "cause", "reason")

# Under each package of `held_back`. Each is the field of HeldBack with the same name.
HELD_BACK_KEYS = ("version", "by", "needs")

# On each package's line, after `sha256`, and under each package of `direct`. Each is a field of Links.
LINK_KEYS = ("asked", "needs", "native")

# Under each package of `direct`. Each is the field of DirectPackage with the same name.
DIRECT_KEYS = ("version", "git", "ref", "commit", "url", "path", "sha256", "subdirectory", "editable")

# Under each package of `build`, followed by `tools`. Each is the field of BuildRecipe with the same name.
BUILD_KEYS = ("with_environment", "requires", "backend_asks", "uses", "archs", "minutes")
