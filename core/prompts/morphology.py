"""English morphology: parts of speech, inflection of nouns, and color adjectives."""

from collections.abc import Sequence
from functools import lru_cache

from . import vocabulary
from .vocabulary import FUNCTION_WORDS, INVARIANT_NOUNS

IRREGULAR_PLURALS = {"person": "people", "die": "dice", "leaf": "leaves"}
IRREGULAR_SINGULARS = {plural: singular for singular, plural in IRREGULAR_PLURALS.items()}
ADJECTIVE_SUFFIXES = ("ic", "al", "ly", "ed", "ing", "ful", "ous")


@lru_cache(maxsize=8192)
def _get_lexicon_lemmas(word: str) -> dict[str, tuple[str, ...]]:
    """Return the lemmas of `word` by part of speech. The result is empty for an out-of-vocabulary word."""
    from lemminflect import getAllLemmas

    return getAllLemmas(word)


@lru_cache(maxsize=8192)
def _infer_lemmas(word: str) -> dict[str, tuple[str, ...]]:
    """Return the lemmas of `word` by part of speech, with a prediction for an out-of-vocabulary word."""
    from lemminflect import getAllLemmasOOV

    if "-" in word or word.endswith(("'s", "s'")):
        head = word.rpartition("-")[2]
        return {"NOUN": (word.removesuffix(head) + singularize_word(head),)} if is_plural(head) else {"ADJ": (word,)}
    lemmas = _get_lexicon_lemmas(word)
    if lemmas.keys() == {"VERB"} and lemmas["VERB"][0] in (word, word.removesuffix("s")):
        return lemmas | {"NOUN": lemmas["VERB"]}  # the lexicon has "log" and "knifes" only as verbs
    if lemmas or len(word) < 3 or not word.endswith("s") or word.endswith(("ss", "ous")):
        return lemmas or {"NOUN": (word,)}
    prediction = getAllLemmasOOV(word, "NOUN")["NOUN"][0]
    return {"NOUN": (word[:-1] if prediction == word and not word.endswith("us") else prediction,)}


@lru_cache(maxsize=4096)
def singularize_word(word: str) -> str:
    if len(word) < 3 or not word[0].isalpha():
        return word
    return IRREGULAR_SINGULARS.get(word) or _infer_lemmas(word).get("NOUN", (word,))[0]


def is_plural(word: str) -> bool:
    return word in INVARIANT_NOUNS or ("'" not in word and singularize_word(word) != word)


def is_noun(word: str) -> bool:
    return word not in FUNCTION_WORDS and "NOUN" in _infer_lemmas(word)


def is_attributive_plural(word: str) -> bool:
    """Return whether the plural form `word` can modify a noun: "fish tanks", "sports cars", "christmas trees"."""
    return word in INVARIANT_NOUNS or word == "sports" or not _get_lexicon_lemmas(word)


def is_compound(modifier: str, noun: str) -> bool:
    return f"{modifier} {singularize_word(noun)}" in vocabulary.COMPOUND_NOUNS


def is_modifier(word: str) -> bool:
    """Return whether `word` is an adjective, an adverb or a participle."""
    lemmas = _infer_lemmas(word)
    return word not in FUNCTION_WORDS and (is_participle(word) or "ADJ" in lemmas or "NOUN" not in lemmas)


def can_be_name(word: str) -> bool:
    """Return whether `word` is out of vocabulary and has no adjective suffix."""
    return word.isalpha() and not _get_lexicon_lemmas(word) and not word.endswith(ADJECTIVE_SUFFIXES)


def is_known_word(word: str) -> bool:
    return word in FUNCTION_WORDS or bool(_get_lexicon_lemmas(word))


def can_be_verb(word: str) -> bool:
    return "VERB" in _get_lexicon_lemmas(word)


def is_participle(word: str) -> bool:
    is_regular = word.endswith(("ing", "ed")) and _get_lexicon_lemmas(word).get("VERB", (word,))[0] != word
    return is_regular or word in ("cut", "split", "spread")


@lru_cache(maxsize=4096)
def get_lemma(noun: str) -> str:
    """Return `noun` in the singular and in lower case: "wine glass" for "Wine Glasses"."""
    phrase, link, complement = " ".join(noun.lower().replace("_", " ").strip(" .,;:!?\"'").split()).partition(" of ")
    *modifiers, head = phrase.split() or [""]
    return " ".join([*modifiers, singularize_word(head)]) + link + complement


def get_head_noun(noun: str) -> str:
    """Return the last word of the lemma of `noun`: "glass" for "Wine Glasses"."""
    return get_lemma(noun).rpartition(" ")[2]


@lru_cache(maxsize=4096)
def pluralize_noun(noun: str) -> str:
    from lemminflect import getInflection

    phrase, link, complement = noun.partition(" of ")
    *modifiers, head = phrase.split()
    plural = head if is_plural(head) else IRREGULAR_PLURALS.get(head) or getInflection(head, "NNS")[0]
    return " ".join([*modifiers, plural]) + link + complement


def inflect_noun(count: int, noun: str) -> str:
    """Return `noun` in the singular if `count` is 1, and otherwise in the plural."""
    phrase, link, complement = noun.partition(" of ")
    *modifiers, head = phrase.split() or [""]
    if not head.isascii() or not head[:1].isalpha() or head in INVARIANT_NOUNS or head in vocabulary.PAIRED_NOUNS:
        return noun
    return " ".join([*modifiers, singularize_word(head)]) + link + complement if count == 1 else pluralize_noun(noun)


def inflect_written_noun(count: int, written: str) -> str:
    """Inflect a noun as `inflect_noun` does, and preserve its letter case."""
    inflected = inflect_noun(count, written.lower())
    return "".join(written[i] if written[i : i + 1].lower() == char else char for i, char in enumerate(inflected))


def get_noun_forms(noun: str) -> set[str]:
    return {noun, inflect_noun(1, noun), inflect_noun(2, noun)}


def format_count(count: int, noun: str) -> str:
    """Return "1 apple" or "2 apples"."""
    return f"{count} {inflect_noun(count, noun)}"


def find_color(words: Sequence[str]) -> str:
    """Return the color of the noun `words[-1]`, or "" if there are none or several, or for "blue eyed cats"."""
    indices = [index for index, word in enumerate(words[:-1]) if word in vocabulary.COLOR_NAMES]
    if len(indices) != 1 or singularize_word(words[-1]) in vocabulary.PERSON_NOUNS or "not" in words or "non" in words:
        return ""
    color, next_word = words[indices[0] : indices[0] + 2]
    describes_part = next_word == "-" or (indices[0] + 2 < len(words) and next_word.endswith("ed"))
    is_name = f"{color} {singularize_word(next_word)}" in vocabulary.COLOR_COMPOUNDS or is_compound(color, next_word)
    return "" if describes_part or is_name else color


def split_color(noun: str) -> tuple[str, str]:
    """Return ("red", "sports cars") for "red sports cars", and ("", noun) if `noun` has no color."""
    color = find_color(noun.split())
    return color, " ".join(word for word in noun.split() if word != color) if color else noun
