"""Word lists of the parser. Nouns are singular, and entries are spelled as users type them."""


def _parse_words(words: str) -> frozenset[str]:
    """Split `words` at spaces. An underscore joins the words of one entry."""
    return frozenset(word.replace("_", " ") for word in words.split())


FUNCTION_WORDS = _parse_words(
    "a an the of on in at by to for from with without and or but as is are was were be has have that which who while "
    "under over above below near beside behind between among around against across along into onto inside outside "
    "through next atop beneath underneath upon off up down each all this these those its his her their my "
    "during like than not no within toward towards past plus per every both where there i it they them itself "
    "another amid amidst alongside before after via except including together apiece"
)
INVARIANT_NOUNS = _parse_words(
    "sheep fish deer moose bison buffalo cattle aircraft spacecraft goldfish jellyfish starfish salmon trout shrimp "
    "squid swine elk reindeer koi broccoli sushi samurai pokemon emoji fruit scissors"
)
PAIRED_NOUNS = _parse_words("scissors sunglasses jeans pants trousers shorts headphones binoculars")
# A modifier is not part of the noun, except in these, where it changes the object's class.
COMPOUND_NOUNS = _parse_words(
    "hot_air hot_dog potted_plant dining_table parking_meter remote_control french_fry sticky_note light_bulb "
    "polar_bear golden_retriever german_shepherd rolling_pin frying_pan rocking_chair rocking_horse sweet_potato "
    "green_pea green_bean red_bean gummy_bear red_panda ice_cream traffic_light comic_book "
    "teddy_bear sea_horse sea_lion prairie_dog corn_dog guinea_pig wine_glass"
)

# The colors that can be checked on an object.
COLOR_NAMES = tuple("red orange yellow green blue purple pink brown black white grey gray".split())
# In these the color word names a species or a content, and does not predict the pixels.
COLOR_COMPOUNDS = _parse_words(
    "red_wine white_wine green_tea black_tea black_coffee orange_juice orange_tree orange_blossom blue_whale blue_jay "
    "blue_cheese white_shark white_rhino black_rhino black_bear brown_bear red_fox red_deer grey_wolf gray_wolf "
    "black_eye blue_eye green_eye brown_eye"
)
PERSON_NOUNS = _parse_words("person man woman child kid boy girl lady guy baby adult")
# Adjectives that are also nouns, but refer to the previous noun in "3 red apples and 2 green".
COLORS_AND_SIZES = _parse_words(
    "red green blue yellow black white brown grey gray pink purple big small large little tiny"
)

# After a number, these make it a measure: "35mm", "a 5 year old".
UNIT_WORDS = _parse_words(
    "year yo yr decade century month week day morning afternoon evening night hour minute second o'clock am pm bc ad "
    "mm cm km m k d s x p bit px pixel megapixel mp dpi fps hz percent degree inch ft foot meter metre mile mph kg g "
    "gram pound lb oz ounce ml litre liter gallon watt volt karat carat time step storey story point dollar euro cent "
    "μm th st nd rd"
)
UNITS_OR_NOUNS = _parse_words("morning evening night time step point dollar day foot pound")
# In the singular, these make it an adjective: "two tone", "5 star", "three quarter view".
MEASURE_WORDS = _parse_words(
    "star tone door seat wheel leaf quarter pack tier layer string way speed panel strand stroke legged"
)
# Before a number, these make it part of a name, a date or a setting: "Formula 1", "July 4", "ISO 100".
LABEL_WORDS = _parse_words(
    "iso number route highway age aged seed version size level chapter episode season volume vol part page rank "
    "score grade class type model mark mk series gen generation phase figure room area sector district channel "
    "cfg steps strength weight ar v stylize chaos formula war engine unreal unity blender cinema apollo boeing airbus "
    "porsche ferrari fiat peugeot mazda tesla nintendo playstation xbox atari commodore iphone ipad galaxy pixel "
    "fallout halo gta sims persona witcher portal dota overwatch battlefield portra ektar "
    "cinestill midjourney diffusion flux dall-e january february april june july august september october november "
    "december"
)
SPELLED_LABEL_WORDS = _parse_words("formula war number age aged size level chapter")  # also before a number word
LETTERING_VERBS = _parse_words("says saying reads titled named")  # precede text that is to be drawn
# Idioms and titles that contain a number or a plural.
NUMBER_IDIOMS = _parse_words("one_another no_one the_one each_one which_one as_one force_one xbox_one")
PLURAL_TITLES = _parse_words(
    "star_wars clone_wars angry_birds ninja_turtles power_rangers hot_wheels looney_tunes transformers"
)

# Parts of objects, layouts and image properties. They are not targets in a prompt that has other counts.
ANATOMY_NOUNS = _parse_words(
    "eye eyebrow ear head face mouth tooth fang horn antler tusk arm hand finger thumb fist shoulder elbow leg knee "
    "foot toe paw claw hoof tail wing tentacle braid ponytail pigtail limb"
)
PART_NOUNS = _parse_words(
    "wheel door window handle sail mast petal string button spoke blade stripe spot hole layer floor wall"
)
LAYOUT_NOUNS = _parse_words(
    "row column line group pile stack cluster bunch set pair piece half third quarter part section"
)
SETTING_NOUNS = _parse_words("side corner end direction place light")
# These are layouts only after "in" or "into".
SHAPE_NOUNS = _parse_words("circle ring slice wedge chunk segment shard fragment crumb team")
IMAGE_PROPERTY_NOUNS = _parse_words(
    "color colour tone shade hue palette style view angle perspective dimension source subject focus exposure shot "
    "size kind type variation way quality resolution detail lens film lighting background"
)
# "No text" is a negative prompt, not a count of 0.
NEGATIVE_PROMPT_NOUNS = _parse_words(
    "text word letter caption watermark logo signature border frame shadow reflection highlight gradient outline "
    "artifact artefact blur noise grain distortion deformity defect flaw blemish wrinkle duplicate error makeup "
    "clothes hair smile expression emotion lineart shading filter effect crop cropping clutter distraction object "
    "item thing one other extra more longer"
)
GROUP_NOUNS = _parse_words("row column line group set stack pile bunch cluster pair")  # "3 rows of 4 apples" is 12
FRACTION_NOUNS = _parse_words("half third quarter fourth fifth sixth eighth")
PEOPLE_COLLECTIVES = _parse_words("family group team crew party band gang squad")  # "a family of five" is 5 people
MEDIUM_NOUNS = _parse_words(
    "photo photograph picture image shot painting watercolor watercolour cartoon sketch drawing illustration render "
    "rendering print art artwork"
)
STYLE_NOUNS = (MEDIUM_NOUNS | IMAGE_PROPERTY_NOUNS).union(
    _parse_words("masterpiece light bokeh anime close-up closeup photorealistic hyperrealistic cinematic hd uhd hdr")
)
# These are never part of a noun.
ACTION_VERBS = _parse_words("wearing holding carrying chasing riding playing watching drinking pulling")
CONVERSION_VERBS = _parse_words("change turn increase decrease reduce")  # a total follows their "to"
POSITION_WORDS = _parse_words("left right top bottom front back foreground background middle center centre above below")
VAGUE_AMOUNTS = _parse_words(
    "few several some many multiple numerous various lot lots bunch handful couple number plenty dozens most"
)
ADDITIVE_WORDS = _parse_words("another other more additional extra")
# These introduce what an image shows: "the photo shows 3 cats", "on the rug lie 3 cats".
PRESENTATION_VERBS = _parse_words(
    "is are shows showing depicts depicting features featuring contains containing stand stands sit sits lie lies "
    "rest rests hang hangs float floats"
)
# In a paragraph, a digit after these is an index: "Panel 3", "image 2".
INDEXED_NOUNS = _parse_words(
    "image photo picture panel frame layer cell step slide scene shot row column line option stage view pose day"
)
# These describe an input of the model, and not its output: "the three attached photos".
INPUT_WORDS = _parse_words("attached uploaded provided supplied reference references input inputs")
# Lettering, lighting, design and narration. A paragraph does not ask to count these.
ABSTRACT_NOUNS = _parse_words(
    "word sentence paragraph phrase title subtitle headline slogan tagline caption text font typeface number numeral "
    "digit language keyword lyric quote name hashtag bullet follower like ratio format mode level version stage phase "
    "season era period moment beat act concept idea theme story trait aspect feature option category rule task goal "
    "requirement output response answer prompt key softbox strobe catchlight stop highlight shadow glow texture "
    "pattern material finish effect accent gradient stroke pass take area zone region edge axis plane space world "
    "mood gesture movement motion look hairline quadrant reality"
)
# These can stand for any counted noun: "seven apples ... the seven fruits".
GENERIC_NOUNS = _parse_words("object item subject element thing instance entity figure individual character")
CATEGORY_NOUNS = _parse_words("fruit vegetable animal creature bird pet flower bloom vehicle person friend piece")

# The keys of JSON and of `key: value` lines. A field with one of these words in a key lists what to leave out.
NEGATIVE_KEYS = _parse_words("negative negatives avoid exclude excluded exclusions forbidden prohibited banned")
# These are matched with the last word of a key.
LETTERING_KEYS = _parse_words(
    "text title subtitle headline slogan tagline lettering typography font quote sign banner says saying reads reading"
)
NON_SCENE_KEYS = LETTERING_KEYS - {"sign", "banner"} | _parse_words("camera lens lighting palette resolution ratio")
# The siblings that name the object of a count field, in order of preference.
NOUN_KEYS = tuple("noun object item name subject label species type category description desc".split())

# Frequent words of German, Spanish, French, Italian, Portuguese and Dutch that no English prompt borrows.
NON_ENGLISH_FUNCTION_WORDS = _parse_words(
    "auf ein eine einem einer einen und mit der dem zwischen neben unter una uno unos sobre en entre "
    "junto une un sur dans avec et des sul sulla nel nella su uma um em numa num na een op het naast"
)
