import pytest

from autoseg.core.names import has_mr_word, parse_laterality, parse_modalities, standardize_name

SPELLINGS = {
    "Parotid_L": [
        "Lt Parotid",
        "parotid left",
        "LeftParotid",
        "L_PAROTID",
        "LParotid",
        "ParotidL",
        "Parotid gland (L)",
    ],
    "Parotid_R": ["RT PAROTID", "parotid-r", "Rt. Parotid", "RightParotid"],
    "SpinalCord": ["spinal cord", "Cord", "SPINAL_CORD"],
    "SpinalCord_PRV05": ["spinal cord prv05"],
    "Brainstem": ["Brain Stem", "BrainStem"],
    "Bone_Mandible": ["Mandible"],
    "OpticNrv_L": ["Left Optic Nerve"],
    "Lung_L": ["Lt Lung"],
    "GTVp": ["gtvp", "GTV_p", "GTV-P"],
    "PTV_70": ["PTV70", "ptv 70"],
    "Tumor_Bed": ["tumor bed", "TumorBed"],
    "Parotid_L-PTV": ["lt parotid - ptv"],
    "Vertebra_L1": ["vertebra l1"],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_map_to_same_standard_name(name):
    assert {standardize_name(spelling) for spelling in [name, *SPELLINGS[name]]} == {name}


def test_distinct_structures_keep_distinct_names():
    names = [
        *("Parotid", "Parotid_L", "Parotid_R", "Parotids", "Parotid_L+3mm", "Parotid_L-PTV", "Parotid_L+PTV"),
        *("GTV", "GTVp", "GTVn", "PTV54.5", "PTV545", "PTV54", "L1", "1_L", "Brain", "Brainstem", "L", "R"),
        *("Lung_L_R", "Heart", "Heart~", "肝", "肺", "_", "-"),
    ]
    assert len({standardize_name(name) for name in names}) == len(names)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, {"CT"}) for name in ("CT", "simCT", "kVCT", "planning CT", "CTres")),
        *((name, {"PET"}) for name in ("PET", "SUVbw", "FDG_PET")),
        *((name, {"MR"}) for name in ("MRI", "T1c", "MR_T2", "FLAIR")),
        ("PET_CT", {"CT", "PET"}),
        ("Rectum", set()),
    ],
)
def test_modalities_are_parsed(name, expected):
    assert parse_modalities(name) == expected


@pytest.mark.parametrize(("name", "expected"), [("MR_T1", True), ("T2w", True), ("simCT", False)])
def test_mr_words_are_detected(name, expected):
    assert has_mr_word(name) == expected


@pytest.mark.parametrize(
    ("name", "laterality"), [("LeftParotid", "L"), ("parotid_rt", "R"), ("Parotid", None), ("Parotid_L_R", None)]
)
def test_laterality_is_parsed(name, laterality):
    assert parse_laterality(name) == (laterality, ("parotid",))
