import threading

import open_clip
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from prefer_fast import PreferError, Vocabulary
from prefer_fast.encoders.class_prompts import ClassPrompts
from prefer_fast.encoders.tokens import PromptTokenizer
from prefer_fast.prompts.templates import around_slots, as_templates

CLIP = open_clip.SimpleTokenizer()
OURS = PromptTokenizer(CLIP)
TEMPLATES = [
    "a photo of a {}",
    "a {} in the snow",
    "{}",
    "A photo of the {c}.",
    "the ({})'s own, <b> x",
    "a {} beside another {}",
    "un café & {}",
    "x{}amp; y",
    "well. {} ! " + "far " * 70,
    "far " * 80 + "{}",
]
AWKWARD = [*"aZ '.;&<#!(7\t\nÃÂ©œΣ猫é’ﬁİ\u0301\xa0\x1b", "amp", "&lt", "'s", "long " * 40, "Ã©"]
names = st.lists(st.sampled_from(AWKWARD), max_size=6).map("".join) | st.text(max_size=12)


def padded(tokens):
    return torch.nn.functional.pad(tokens.ids, (0, 77 - tokens.ids.shape[1])).long()


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(names, min_size=1, max_size=3))
@example(["Ã", "Â", "ΟΔΟΣ", "R&", "salt & pepper", "{}", "{c} {0}", "!"])
def test_joined_pieces_give_open_clips_tokens(labels):
    prompts = [label.join(around_slots(template)) for template in TEMPLATES for label in labels]
    expected = CLIP(prompts)
    for tokens in (OURS.templates(labels, TEMPLATES), OURS.texts(prompts)):
        assert torch.equal(padded(tokens), expected)
        assert torch.equal(tokens.lengths, expected.argmax(1) + 1)
        assert tokens.cut == sum(len(CLIP.encode(prompt)) > 75 for prompt in prompts)


@pytest.mark.parametrize("text", ["<end_of_text>", "<END_OF_TEXT>", "&lt;start_of_text&gt;"])
def test_special_tokens_in_a_label_are_plain_words(text):
    for tokens in (OURS.texts([f"a {text} dog"]), OURS.templates([text], ["a {} dog"])):
        inner = tokens.ids[0, 1:-1].tolist()
        assert not set(inner) & set(CLIP.all_special_ids)
        assert CLIP.decode(inner).endswith("_ of _ text > dog ")


def test_a_template_file_may_have_a_mark_blank_lines_and_either_slot(tmp_path):
    (tmp_path / "t.txt").write_bytes(b"\xef\xbb\xbfa {} \r\n\r\nthe {c}\r\n")
    assert as_templates(tmp_path / "t.txt") == ["a {}", "the {c}"]


@pytest.mark.parametrize(
    "text", ['["a {}", "the {c}"]', '{"pets": [\n"a {}",\n"the {c}"]}', "# mine {}\na {}\nthe {c}"]
)
def test_a_template_file_may_be_json_or_have_comments(tmp_path, text):
    (tmp_path / "t.txt").write_text(text)
    assert as_templates(tmp_path / "t.txt") == ["a {}", "the {c}"]


@pytest.mark.parametrize(
    ("templates", "cause"),
    [([], "1 to 1,000"), (["a {}"] * 1001, "got 1,001"), (["a {}", "a {x}"], "template 2 has no")],
)
def test_bad_templates_are_refused(templates, cause):
    with pytest.raises(PreferError, match=cause):
        as_templates(templates)


def test_the_next_chunk_is_tokenized_on_this_thread_once_this_ones_work_is_queued(
    encoder, monkeypatch
):
    events = []

    def noted(event, function):
        return lambda *call: events.append((event, threading.get_ident())) or function(*call)

    tower = encoder.text
    monkeypatch.setattr(tower, "tokenize_templates", noted("tokenize", tower.tokenize_templates))
    monkeypatch.setattr(type(tower), "__call__", noted("queue", type(tower).__call__))
    chunks = ClassPrompts(Vocabulary(["a", "b"])).embed(encoder, [range(1), range(1, 2)])
    list(map(noted("use", id), chunks))
    order = ["tokenize", "queue", "tokenize", "use", "queue", "use"]
    assert events == [(event, threading.get_ident()) for event in order]
