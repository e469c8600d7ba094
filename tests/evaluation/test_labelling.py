import numpy as np

from prefer_fast import Vocabulary
from prefer_fast.evaluation.labelling import Labelling


def test_a_folder_with_decomposed_accents_finds_its_label():
    folders = Vocabulary(["Cafe\u0301", "dog"])  # as macOS spells file names
    own = Labelling(folders, np.arange(2), np.arange(2), np.array(["photo", "photo"]))
    assert own.against(Vocabulary(["dog", "caf\u00e9"])).labels.tolist() == [1, 0]
