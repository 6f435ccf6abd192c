"""HAMi's and Volcano's parts of a model's name, as entries of `vgpu.io/models`."""

import re

# A model's number is a word such as H20 or 4090. The 80 of 80GB and the 4 of SXM4 are none.
_ENDS_IN_LETTERED_NUMBER = re.compile(r"(^|[\W_])[a-z]{1,2}[0-9]+$", re.IGNORECASE)
_ENDS_IN_BARE_NUMBER = re.compile(r"(^|[\W_])[0-9]{3,}$")


def entries(parts: list[str]) -> list[str]:
    """Each part matches anywhere in a name, but a model's number never matches a longer one.

    HAMi and Volcano search a name that has NVIDIA- before it, so a part may begin with that.
    """
    found = []
    for part in parts:
        found += _entries_of(part, "*")
        if (vendor := part[:7].casefold()) in ("nvidia", "nvidia-"):
            found += _entries_of(part[len(vendor) :], "")
    return found


def _entries_of(part: str, before: str) -> list[str]:
    if _ENDS_IN_LETTERED_NUMBER.search(part):
        return [part.strip()]  # An entry without a star matches whole words.
    if _ENDS_IN_BARE_NUMBER.search(part):
        # As words, RTX 6000 would also match an RTX PRO 6000.
        return [f"{before}{part}{after}" for after in ("", " *", "-*")]
    return [f"{before}{part}*"]
