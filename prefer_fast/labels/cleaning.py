"""From a label as data sets spell it to the words that go into a prompt."""

import re
import unicodedata

# A first word needs three letters, or to be an acronym: this spares iPod, WiFi and McIntosh.
_CAMEL_CASE = re.compile(r"(?!Mac[A-Z])(?:[A-Za-z][a-z]{2,}|[A-Z]{2,}?)(?:[A-Z][a-z]+)+\d*")
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_COMMENT = re.compile(r"(#+|//) +\S|#[-=#]{2}|```\w*$")
# How data sets file their classes: 001.Name, n02085620-Name, and /n/name under its initial.
_FOLDER_PREFIX = re.compile(r"\d{3}\.(?=[A-Za-z]{2})|n\d{8}[-_](?=\w)|/([a-z])/(?=\1)", re.I)

# By spelling alone these cannot be told from SeaLake.
_BRANDS = re.compile(
    "AirPods?|AirTags?|BlackBerry|DreamWorks|FaceTime|FedEx|GameCube|GitHub|HomePod|JavaScript"
    "|KitKat|KitchenAid|LinkedIn|MasterCard|NetBeans|OnePlus|PayPal|PlayStation|PowerPoint"
    "|PowerShell|SanDisk|SpongeBob|StarCraft|TensorFlow|ThinkPad|TikTok|TypeScript|WhatsApp"
    "|WordPress|YouTube"
)


def prompt_name(name: str) -> str:
    """`aircraft_carrier` and `AnnualCrop` as separate words; ordinary names are left alone."""
    words = name
    if prefix := _FOLDER_PREFIX.match(words):
        words = words[prefix.end() :]
    if " " not in name and (name.startswith("/") or "_" in name):
        words = words.replace("/", " ")  # a path, unlike AC/DC
    words = words.replace("_", " ")
    # Whoever wrote a space in a name did not also run words together in it.
    if " " not in name and not name.islower():
        words = " ".join(map(_split_camel_case, words.split()))
    return " ".join(words.split()) or name


def _split_camel_case(word: str) -> str:
    if _CAMEL_CASE.fullmatch(word) and not _BRANDS.match(word):
        return _WORD_START.sub(" ", word)
    return word


def plain_name(name: str) -> str:
    """What two spellings of one class share, whatever their case, underscores or Unicode form."""
    return unicodedata.normalize("NFC", prompt_name(name)).casefold()


def is_comment(line: str) -> bool:
    """`# pets` is a comment, and so is a pasted code fence; `#sunset` is a label."""
    return line.startswith(("#", "//", "```")) and bool(_COMMENT.match(line))
