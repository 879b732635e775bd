"""Tell whether one of the user's files holds a credential, and so must not be handed on in an image or a bundle."""

from __future__ import annotations

import re
from pathlib import Path

from dsenv.masking import redact

_MOST_BYTES = 32 << 20  # a larger file is data
_SETTINGS = ("", ".cfg", ".conf", ".env", ".ini", ".json", ".properties", ".toml", ".yaml", ".yml")
_KEY = r"""(?:password|passwd|secret|(?:api|secret|access|private|wandb)[_-]?key
    | (?:hf|hub|api|auth|access|github|wandb)[_-]token)"""
_ANYWHERE = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----\s*[\w+/]{20}"
    r"|\b(hf_[A-Za-z]{34}|gh[pousr]_\w{36}|glpat-[\w-]{20}|AKIA[0-9A-Z]{16})\b"
)
_LOGIN = re.compile(
    r"(?i)\b(?:https?|ssh)://[^/\s:@{}$<>]+:(?!(?:pass(?:word|wd)?|pwd|secret|token|x+)@)"
    r"[^/\s@{}$<>*]+@(?![\w.-]*example\.)"
)
# In code, such a name is common. Its value must also look like a secret: long, and with both letters and digits.
_SECRET_VALUE = re.compile(
    rf"""(?ix) {_KEY} [\\"'\] ]{{0,4}} [:=] [\\"' ]{{0,3}}
    (?=[a-z_-]*\d) (?=[\d_-]*[a-z]) [\w-]{{16,}} (?![\w.(\[-])"""
)
# A tokenizer's `pad_token` is none, and neither is a placeholder.
_SECRET_KEY = re.compile(
    rf"""(?imx) ^[\s{{"'-]* (?:export\s+)? (?:[\w.-]*{_KEY} | token) ["']? \s*[:=][ \t]* ["']?
    (?! (?:null|none|true|false|auto|changeme|x+)\b | your[_-] ) [^\s"'$<{{\[*\#,~][^\s"']{{3}}"""
)


def holds_credential(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        return False
    text = path.read_text("utf-8", "replace").replace("\0", "")
    if any(pattern.search(text) for pattern in (_ANYWHERE, _LOGIN, _SECRET_VALUE)):
        return True
    if path.suffix in _SETTINGS and _SECRET_KEY.search(text):
        return True
    if "requirements" not in str(path) and path.name not in ("pyproject.toml", "uv.toml", "pip.conf"):
        return False
    addresses = re.findall(r"(?m)^[^#\n]*?(?:url|links|-[if] |@ )\W{0,5}(https?://[^\s'\"]+)", text)
    return any("${" not in url and redact(url) != url for url in addresses)
