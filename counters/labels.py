"""Maps the user's nouns to a detector's labels."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from ..core.errors import InvalidInputError
from ..core.prompts.morphology import get_lemma

COCO_LABELS = tuple(
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,stop sign,parking meter,"
    "bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,backpack,umbrella,handbag,tie,suitcase,frisbee,"
    "skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,"
    "wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,"
    "chair,couch,potted plant,bed,dining table,toilet,tv,laptop,mouse,remote,keyboard,cell phone,microwave,oven,"
    "toaster,sink,refrigerator,book,clock,vase,scissors,teddy bear,hair drier,toothbrush".split(",")
)
# Other spellings and words for a label. Detectors use them too: RT-DETR's checkpoints have Pascal VOC's.
LABEL_SYNONYMS = {
    "person": "human",
    "bicycle": "bike",
    "car": "automobile",
    "motorcycle": "motorbike",
    "airplane": "aeroplane,plane",
    "truck": "lorry",
    "tie": "necktie",
    "wine glass": "wineglass",
    "hot dog": "hotdog",
    "donut": "doughnut",
    "couch": "sofa,settee",
    "potted plant": "pottedplant,houseplant,pot plant",
    "dining table": "diningtable,table",
    "tv": "tvmonitor,television",
    "remote": "remote control",
    "cell phone": "phone,cellphone,smartphone",
    "refrigerator": "fridge",
    "teddy bear": "teddy",
    "hair drier": "hair dryer,hairdryer",
}
# Subclasses that a detector reports as the label. The mapping is one-way: a detector of ducks cannot count birds.
LABEL_SUBCLASSES = {
    "person": "man,woman,child,kid,boy,girl,lady,guy,adult,pedestrian",
    "car": "taxi",
    "airplane": "jet,aircraft",
    "boat": "ship,sailboat,yacht,canoe",
    "bird": "crow,pigeon,seagull,gull,sparrow,duck,goose,swan,parrot,flamingo",
    "cat": "kitten,kitty",
    "dog": "puppy",
    "horse": "pony",
    "sheep": "lamb",
    "cow": "cattle,calf,bull",
    "sports ball": "tennis ball,soccer ball,football,basketball,baseball",
    "cup": "mug,teacup",
    "mouse": "computer mouse",
}
SYNONYM_TO_LABEL = {word: label for label, words in LABEL_SYNONYMS.items() for word in words.split(",")}
SUBCLASS_TO_LABEL = {word: label for label, words in LABEL_SUBCLASSES.items() for word in words.split(",")}
# These end in a label, but are not of its class.
UNRELATED_COMPOUNDS = "sea horse,sea cow,prairie dog,corn dog,gummy bear,cable tie,crab cake,rice cake".split(",")
MAX_LISTED_LABELS = 12  # in an error message


@lru_cache(maxsize=1024)
def find_label(noun: str, labels: tuple[str, ...]) -> str | None:
    """Return the label that matches the longest suffix of `noun`: "red apples" is "apple", "hot dogs" is not "dog"."""
    label_by_lemma = {get_lemma(label): label for label in labels}
    aliases = {SYNONYM_TO_LABEL[word]: label for word, label in label_by_lemma.items() if word in SYNONYM_TO_LABEL}
    label_by_lemma = aliases | label_by_lemma
    words = get_lemma(noun).split()
    for start in range(len(words)):
        suffix = " ".join(words[start:])
        if suffix == "mouse" and "keyboard" in label_by_lemma:  # COCO's is the device; the bare noun is the animal
            return None
        coco_label = SYNONYM_TO_LABEL.get(suffix) or SUBCLASS_TO_LABEL.get(suffix, suffix)
        if label := label_by_lemma.get(suffix) or label_by_lemma.get(coco_label):
            return label
        if suffix in UNRELATED_COMPOUNDS:
            return None
    return None


def is_synonym(noun: str, label: str) -> bool:
    """Return whether both name the same class. "yachts" is only a subclass of "boat"."""
    return len({SYNONYM_TO_LABEL.get(lemma, lemma) for lemma in map(get_lemma, (noun, label))}) == 1


def is_related(noun: str, other: str) -> bool:
    """Return whether one of the two nouns includes the other, as "birds" includes "ducks" and "small birds"."""
    return any(find_label(first, (second,)) for first, second in ((noun, other), (other, noun)))


def find_class_indices(nouns: Sequence[str], labels: Mapping[int, str], detector_name: str) -> list[list[int]]:
    """Return the keys of `labels` for each noun. Raises InvalidInputError unless each noun has a distinct label."""
    noun_by_label: dict[str, str] = {}
    for noun in nouns:
        label = find_label(noun, tuple(labels.values()))
        if label is None:
            known_labels = sorted(set(labels.values()) - {"N/A"})
            listing = ", ".join(known_labels[:MAX_LISTED_LABELS])
            if len(known_labels) > MAX_LISTED_LABELS:
                listing += f" and {len(known_labels) - MAX_LISTED_LABELS} more"
            raise InvalidInputError(
                f'{detector_name} cannot count "{noun}". It knows {listing}. The detector "auto" takes any noun.'
            )
        if label in noun_by_label:
            both_nouns = f'both "{noun_by_label[label]}" and "{noun}"'
            raise InvalidInputError(f'{detector_name} sees {both_nouns} as "{label}". Give one total.')
        noun_by_label[label] = noun
    return [[index for index, name in labels.items() if name == label] for label in noun_by_label]
