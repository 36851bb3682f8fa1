"""Parsing of channel and structure names: words, modality, laterality and AAPM TG-263 nomenclature."""

import re
import unicodedata

# Prefixed to a structure name in the alias file, it unites the ROI with other spellings of that structure.
UNION_PREFIX = "+"

_WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])\d*|[^\W\d_][^\W\dA-Z_]*\d*|\d+")
_MODALITY_PATTERNS = {
    "CT": re.compile(r"(ce|nc|nce|cb|kv|mv|ld|p|r|s|plan|planning|sim)?ct(a|ac|res)?"),
    "PET": re.compile(r"(fdg|psma)?(pet|pt)|suv(bw)?|fdg|psma"),
    "MR": re.compile(r".*mri?|t1.*|t2.*|flair|adc|dwi|pdw?|stir"),
}
_LATERALITY_BY_WORD = {
    **dict.fromkeys(("l", "lt", "lft", "left", "li", "links", "gauche"), "L"),
    **dict.fromkeys(("r", "rt", "rgt", "right", "re", "rechts", "droit", "droite"), "R"),
}

# Synonyms of each TG-263 name, in lowercase and without separators.
_SYNONYMS = {
    "A_Aorta": "aorta",
    "A_Carotid": "carotid carotidartery",
    "A_LAD": "lad",
    "Bladder": "urinarybladder",
    "Body": "",
    "Bone_Mandible": "mandible mandibula",
    "Bowel_Large": "largebowel",
    "Bowel_Small": "smallbowel",
    "BrachialPlex": "brachialplexus plexusbrachial",
    "Brain": "",
    "Brainstem": "bstem",
    "Breast": "",
    "CaudaEquina": "cauda",
    "Cavity_Oral": "oralcavity",
    "Chestwall": "",
    "Cochlea": "",
    "Colon_Sigmoid": "sigmoid sigmoidcolon",
    "Esophagus": "oesophagus",
    "Eye": "eyeball globe",
    "Femur_Head": "femoralhead femhead headoffemur",
    "Gallbladder": "",
    "Glnd_Lacrimal": "lacrimal lacrimalgland",
    "Glnd_Submand": "submand submandibular submandibulargland smg",
    "Glnd_Thyroid": "thyroid thyroidgland",
    "Heart": "",
    "Kidney": "",
    "Larynx": "",
    "Lens": "eyelens",
    "Liver": "",
    "Lobe_Temporal": "temporallobe",
    "Lung": "",
    "Musc_Constrict": "constrictor constrictors pharyngealconstrictor",
    "OpticChiasm": "chiasm chiasma",
    "OpticNrv": "opticnerve optnerve optnrv",
    "Parotid": "parotidgland parotis glndparotid",
    "PenileBulb": "",
    "Pituitary": "pituitarygland",
    "Prostate": "",
    "Rectum": "",
    "SeminalVes": "seminalvesicle seminalvesicles",
    "SpinalCanal": "",
    "SpinalCord": "cord myelon",
}
_STANDARD_NAME_BY_SYNONYM = {
    synonym: name
    for name, synonyms in _SYNONYMS.items()
    for synonym in (name.replace("_", "").lower(), *synonyms.split())
}
_TARGET_VOLUME_PATTERN = r"i?[gcpi]tv"
_ACRONYM_PATTERN = re.compile(r"(ct|mri?|pet|prv|ln|sib|oar|roi|[a-z](?=\d))\d*")
# Unlike split_words, this preserves decimal points and symbols, which distinguish structures such as PTV54.5.
_SEPARATOR_PATTERN = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=^[LR])(?=[A-Z][a-z]{2})|(?<!\d)\.|\.(?!\d)|[\s_,()\[\]-]+")
# A minus sign is an operator only before a target volume; elsewhere it is a separator.
_OPERATOR_PATTERN = re.compile(rf"(\+|-(?=[\s_]*{_TARGET_VOLUME_PATTERN}))", re.IGNORECASE)
TARGET_VOLUME_TYPES = ("GTV", "CTV", "PTV")
_ROI_TYPE_PATTERNS = {
    "AVOIDANCE": r".*PRV",
    "PTV": r"PTV(?!.*-)",
    "CTV": r"(CTV|ITV|ICTV)(?!.*-)",
    "GTV": r"I?GTV(?!.*-)|[^-]*(Tumou?r|Lesion|Metastas[ie]s|Cancer)(?!_Bed)",
    "EXTERNAL": r"(Body|External)$",
}


def split_words(name: str) -> list[str]:
    """Return the lowercase words of `name`: the same for `LeftParotid`, `left parotid` and `LEFT_PAROTID`."""
    return [word.lower() for word in _WORD_PATTERN.findall(name)]


def parse_modalities(name: str) -> frozenset[str]:
    """Return the modalities ("CT", "PET", "MR") that a word of `name`, or all its words concatenated, denote."""
    words = split_words(name)
    tokens = [*words, "".join(words)]  # `simCT` and `kVCT` are split at their capitals
    return frozenset(
        modality for modality, pattern in _MODALITY_PATTERNS.items() if any(map(pattern.fullmatch, tokens))
    )


def has_mr_word(name: str) -> bool:
    """Return whether a single word of `name` denotes MR or an MR sequence."""
    return any(map(_MODALITY_PATTERNS["MR"].fullmatch, split_words(name)))


def parse_laterality(name: str) -> tuple[str | None, tuple[str, ...]]:
    """Return the laterality of `name` ("L", "R", or None if absent or contradictory) and its remaining words."""
    words = split_words(name)
    lateralities = {_LATERALITY_BY_WORD[word] for word in words if word in _LATERALITY_BY_WORD}
    laterality = lateralities.pop() if len(lateralities) == 1 else None
    return laterality, tuple(word for word in words if word not in _LATERALITY_BY_WORD)


def is_anatomical_term(word: str) -> bool:
    return word.lower() in _STANDARD_NAME_BY_SYNONYM or word.lower() in _LATERALITY_BY_WORD


def standardize_name(name: str) -> str:
    """Propose a TG-263 name. Unrecognized words are preserved, so distinct structures keep distinct names."""
    tokens = _OPERATOR_PATTERN.split(unicodedata.normalize("NFKC", name).strip())
    return "".join(token if index % 2 else _standardize_operand(token) for index, token in enumerate(tokens)) or name


def infer_roi_type(name: str) -> str:
    """Return the RTROIInterpretedType for a structure name."""
    standard_name = standardize_name(name)
    for roi_type, pattern in _ROI_TYPE_PATTERNS.items():
        if re.match(pattern, standard_name):
            return roi_type
    return "ORGAN"


def is_target_volume(name: str) -> bool:
    return infer_roi_type(name) in TARGET_VOLUME_TYPES


def _standardize_operand(name: str) -> str:
    words = [word.lower() for word in _SEPARATOR_PATTERN.split(name) if word]
    laterality_words = [word for word in words if word in _LATERALITY_BY_WORD]
    suffix = []
    if len(laterality_words) == 1 and len(words) > 1:
        words.remove(laterality_words[0])
        suffix = [_LATERALITY_BY_WORD[laterality_words[0]]]
    prefix = []
    if match := re.fullmatch(rf"({_TARGET_VOLUME_PATTERN}) ?(p|n|sb)?(?![a-z]) ?(.*)", " ".join(words)):
        prefix, words = [match[1].upper() + (match[2] or "")], match[3].split()
    else:
        for word_count in range(len(words), 0, -1):
            if organ := _STANDARD_NAME_BY_SYNONYM.get("".join(words[:word_count])):
                prefix, words = [organ], words[word_count:]
                break
    qualifiers = [
        word.upper()
        if _ACRONYM_PATTERN.fullmatch(word) or re.fullmatch(_TARGET_VOLUME_PATTERN, word)
        else word.capitalize()
        for word in words
    ]
    return "_".join([*prefix, *qualifiers, *suffix])
