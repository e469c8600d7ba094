"""The words that stand for a class inside its prompts."""

from prefer_fast.labels.cleaning import prompt_name
from prefer_fast.labels.columns import look_like_ids
from prefer_fast.labels.vocabulary import Vocabulary

_SYNONYMS_A_LINE = 8  # more would not fit CLIP's context


def wordings(vocabulary: Vocabulary, position: int, verbatim: bool = False) -> list[str]:
    """The class's name, then lines such as `crane, Grus (wading bird)` if it has more to say.

    The name weighs as much as the lines together; docs/taxonomies.md says why. A class's
    own prompt replaces its name and its parent. Verbatim texts are neither cleaned nor joined.
    """
    prompt = vocabulary.prompts[position] if vocabulary.prompts else None
    given = vocabulary.synonyms[position] if vocabulary.synonyms else ()
    if verbatim:
        return list(dict.fromkeys([prompt or vocabulary.names[position], *given]))
    name = prompt or prompt_name(vocabulary.names[position])
    lineage = vocabulary.parents[position] if vocabulary.parents and not prompt else ()
    if not given and not lineage:
        return [name]
    parents = [prompt_name(step.name) for step in lineage[-1:] if not look_like_ids([step.name])]
    note = "".join(f" ({parent})" for parent in parents if parent != name)
    others = [text for text in dict.fromkeys(map(prompt_name, given)) if text != name]
    starts = range(0, max(len(others), bool(note)), _SYNONYMS_A_LINE)
    return [name, *(", ".join([name, *others[at : at + _SYNONYMS_A_LINE]]) + note for at in starts)]
