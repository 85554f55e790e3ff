"""Every setting of params.yaml. docs/settings.md explains them for users."""

import difflib
import itertools
import re
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

FORMAT = 1
# The roles of a candidate's networks. The settings of the last two names take in other candidates'.
OWN, SCREEN, PARTNER = "own", "screen", "partner"
MEMBERS = SCREEN, PARTNER
HEAP_CANDIDATE = "heap"  # what a few-shot data set trains, unless its `only` names another
SMOOTHING_FILTERS = ("mean", "weighted-mean", "gaussian", "minimum", "maximum")
EDGE_FILTERS = (
    *(name + axis for name in ("roberts", "sobel", "prewitt") for axis in ("", "-x", "-y")),
    "laplacian",
)
FILTER_NAMES = (*SMOOTHING_FILTERS, *EDGE_FILTERS, "salt-and-pepper", "gaussian-noise")


def suggestion(word: str, choices: Any) -> str:
    """The end of a sentence about a word that is not among the choices."""
    if close := difflib.get_close_matches(word.lower(), list(choices), n=1):
        return f"did you mean '{close[0]}'?"
    return f"choose from {', '.join(choices)}"


def seconds(duration: str) -> float:
    """Read a duration such as 90s, 5m or 1h30m."""
    units = {"s": 1, "m": 60, "h": 3600}
    part = r"(\d+(?:\.\d+)?) *(h(?:ours?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?) *"
    text = duration.strip().lower()
    if not re.fullmatch(f"(?:{part})+", text):
        raise ValueError(f"'{duration}' is not a duration such as 90s, 5m or 1h30m")
    return sum(float(amount) * units[unit[0]] for amount, unit in re.findall(part, text))


def check_name(name: str) -> str:
    # The strictest of the rules of GTO, DVC and AWS Batch, which all see these names.
    if not re.fullmatch(r"[A-Za-z]([A-Za-z0-9_-]{0,48}[A-Za-z0-9])?", name):
        raise ValueError(
            f"'{name}' cannot be a name: use up to 50 letters without accents, digits, - and _, starting with a letter"
        )
    return name


def _duration(text: str) -> str:
    if seconds(text) <= 0:
        raise ValueError("must be longer than zero")
    return text


def _pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"is not a regular expression ({error})") from None
    return pattern


def _spark_master(address: str) -> str:
    """Small nights never ask Spark, so a typo would otherwise wait for a large one."""
    if address and not re.match(r"yarn$|(spark|k8s)://.|local(-cluster)?(\[.+\])?$", address):
        raise ValueError(f"'{address}' is not a Spark master such as spark://host:7077, k8s://…, yarn or local[4]")
    return address


def _cache_place(given: Any) -> str:
    word = str(given).strip()
    if word.lower() in ("remote", "none", "false", "off"):
        return "remote" if word.lower() == "remote" else "none"
    if not re.match("s3://[^/]", word):
        raise ValueError(f"'{word}' is none of remote (beside the DVC remote), none, and an s3://bucket/prefix")
    return word


def _as_list(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Name = Annotated[str, AfterValidator(check_name)]
Names = Annotated[list[str], BeforeValidator(_as_list)]
Duration = Annotated[str, BeforeValidator(str), AfterValidator(_duration)]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key in given:
            if key not in cls.model_fields:
                raise ValueError(f"'{key}' is not a setting; {suggestion(str(key), cls.model_fields)}")
        return {key: value for key, value in given.items() if value is not None}


class Filter(Settings):
    name: Annotated[str, AnyCase]
    size: Annotated[int, Field(ge=1, le=255)] = 3
    sigma: Annotated[float, Field(gt=0)] | None = None
    magnitude: Annotated[Literal["euclidean", "absolute"], AnyCase] = "euclidean"
    scale: bool = False
    amount: Share = 0.05
    seed: Annotated[int, Field(ge=0)] = 0

    @model_validator(mode="after")
    def _known_name(self) -> Self:
        if self.name not in FILTER_NAMES:
            raise ValueError(f"'{self.name}' is not a filter; {suggestion(self.name, FILTER_NAMES)}")
        if self.size != 3 and self.name not in SMOOTHING_FILTERS:
            raise ValueError(f"only smoothing filters take a size, and '{self.name}' is not one")
        return self


class Split(Settings):
    train: Annotated[float, Field(gt=0, lt=1)] = 0.7
    val: Annotated[float, Field(gt=0, lt=1)] = 0.2
    test: Annotated[float, Field(gt=0, lt=1)] = 0.1
    by: Annotated[Literal["group", "photo"], AnyCase] = "group"
    near_copies: bool = True
    network: bool = True

    @property
    def searches(self) -> bool:
        """Whether to look for copies, and for photos of one subject."""
        return self.by == "group" and self.near_copies

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if abs((total := self.train + self.val + self.test) - 1) > 1e-6:
            raise ValueError(f"train, val and test must add up to 1, not {total:g}")
        return self


class Balance(Settings):
    oversample: bool = True
    minority_below: Share = 0.67
    max_repeats: Count = 10


class Unsure(Settings):
    min_confidence: Share = 0.8
    max_error: Share = 0.02
    min_support: Share = 0.65
    outliers: Annotated[float, Field(ge=0, le=0.5)] = 0.005


class Gate(Settings):
    recall_tolerance: Share = 0.05
    new_class_recall: Share = 0.5


Text = Annotated[str, BeforeValidator(str)]  # YAML reads a name such as 2026 as a number


def parse_classes(given: Any) -> dict[str, str]:
    """Each class's description, from a mapping, a list, or text such as `Audi: four rings, Opel`."""
    if isinstance(given, str):
        given = given.strip().split(next((mark for mark in "\n;" if mark in given.strip()), ","))
    pairs: list[tuple[Any, Any]] = []
    for entry in given if isinstance(given, list) else [given]:
        pairs += entry.items() if isinstance(entry, dict) else [str(entry).partition(":")[::2]]
    classes = [[" ".join(str("" if part is None else part).split()) for part in pair] for pair in pairs]
    counts = Counter(name.casefold() if len(name) > 1 else name for name, _ in classes if name)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"'{repeated[0]}' is listed twice")
    if nameless := [description for name, description in classes if description and not name]:
        raise ValueError(f"the description '{nameless[0]}' has no name before its colon")
    if len(counts) == 1:
        raise ValueError("name at least two classes, with commas between them")
    return {name: description for name, description in classes if name}


class Columns(Settings):
    file: Text | None = None
    label: Text | None = None
    split: Text | None = None
    group: Text | None = None


class Dataset(Settings):
    source: Annotated[str, Field(min_length=1)]
    part: Text | None = None
    layout: Annotated[Literal["classes", "batches"], AnyCase] | None = None
    columns: Columns = Columns()
    classes: Annotated[dict[str, str], BeforeValidator(parse_classes)] = {}
    few_shot: bool = True
    preset: Annotated[str, AnyCase] = "default"
    only: Names = []
    budget: Duration | None = None
    speed: Annotated[float, Field(gt=0)] | None = None
    gpu_speed: Annotated[float, Field(gt=0)] | None = None
    group_pattern: Annotated[str, AfterValidator(_pattern)] | None = None
    rename: dict[str, str] = {}
    filters: Annotated[
        list[Annotated[Filter, BeforeValidator(lambda v: {"name": v} if isinstance(v, str) else v)]],
        BeforeValidator(_as_list),
    ] = []
    split: Split = Split()
    balance: Balance = Balance()
    unsure: Unsure = Unsure()
    gate: Gate = Gate()
    choice: str | None = None

    @property
    def is_few_shot(self) -> bool:
        """Whether it learns from the classes' names and every label, and holds none out."""
        return bool(self.classes) and self.few_shot


Optimizer = Literal["sgd", "momentum", "nesterov", "rmsprop", "adagrad", "adadelta", "adam", "adamw", "nadam"]
_LOOP_SETTINGS = {
    "epochs", "batch_size", "optimizer", "learning_rate", "momentum", "weight_decay", "schedule", "patience",
}  # fmt: skip
_FINETUNE_SETTINGS = {"frozen_epochs", "unfreeze", "head_rate_factor"}


class Candidate(Settings):
    architecture: str
    presets: Annotated[list[Annotated[str, AnyCase]], BeforeValidator(_as_list)] = []
    race: bool = True
    refines: str | None = None
    screen: str | None = None
    max_passed: Annotated[int, Field(ge=0)] | None = None
    partner: str | None = None
    recipe: Annotated[Literal["head", "finetune", "scratch"], AnyCase] = "head"
    pretrained: bool = True
    weights: str | None = None
    size: Annotated[int, Field(ge=16, le=1024)] | None = None
    fit: Annotated[Literal["pad", "crop", "squash"], AnyCase] = "pad"
    pooling: Annotated[Literal["own", "both", "stages", "layers"], AnyCase] = "own"
    precision: Annotated[Literal["fp32", "int8"], AnyCase] = "fp32"
    head: Annotated[Literal["kernel", "linear", "hidden"], AnyCase] | None = None
    hidden_width: Count = 256
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.5
    regularisation: Annotated[float, Field(gt=0)] | None = None
    oversample: bool = True
    augment: bool = True
    views: Annotated[int, Field(ge=0, le=50)] | None = None
    epochs: Count = 10
    frozen_epochs: Annotated[int, Field(ge=0)] = 0
    unfreeze: Count | None = None
    batch_size: Annotated[int, Field(ge=2)] = 32
    optimizer: Annotated[Optimizer, AnyCase] = "adamw"
    learning_rate: Annotated[float, Field(gt=0)] = 3e-4
    head_rate_factor: Annotated[float, Field(gt=0)] = 10
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.9
    weight_decay: Annotated[float, Field(ge=0)] = 1e-4
    schedule: Annotated[Literal["constant", "cosine", "plateau"], AnyCase] = "cosine"
    patience: Count | None = None

    def frozen(self) -> "Candidate":
        """A kernel head on its starting backbone."""
        backbone = {"architecture", "pretrained", "weights", "size", "fit", "pooling", "precision", "oversample"}
        return Candidate(**self.model_dump(include=backbone))

    @property
    def recipe_settings(self) -> dict[str, Any]:
        """All but those that say when it is trained."""
        return self.model_dump(exclude={"presets", "race", "refines"})

    @property
    def head_kind(self) -> str:
        return self.head or ("kernel" if self.recipe == "head" else "linear")

    @property
    def is_solved(self) -> bool:
        """A kernel or linear head on frozen features is a convex problem, which needs no training loop."""
        return self.recipe == "head" and self.head != "hidden"

    @property
    def caches_activations(self) -> bool:
        return self.recipe == "head" or self.views is not None

    @property
    def starts_pretrained(self) -> bool:
        return self.recipe != "scratch" and self.pretrained

    @model_validator(mode="after")
    def _no_idle_settings(self) -> Self:
        idle = set(_LOOP_SETTINGS) if self.is_solved else {"regularisation"}
        idle |= _FINETUNE_SETTINGS if self.recipe != "finetune" else set()
        idle |= {"weights", "views"} if self.recipe == "scratch" else set()
        idle |= {"hidden_width", "dropout"} if self.head != "hidden" else set()
        if given := sorted(idle & self.model_fields_set):
            raise ValueError(f"'{given[0]}' has no effect on recipe '{self.recipe}' with a {self.head_kind} head")
        if self.refines and not self.race:
            raise ValueError("'refines' tries it in the race, but 'race' is false")
        if (self.screen or self.partner) and self.head_kind != "kernel":
            raise ValueError("'screen' and 'partner' need a kernel head")
        if self.max_passed is not None and not self.screen:
            raise ValueError("'max_passed' has no effect without a 'screen'")
        if self.weights and not self.pretrained:
            raise ValueError("'weights' names a file, but 'pretrained' is false")
        if self.recipe == "finetune" and self.views is not None and self.unfreeze is None:
            raise ValueError("'views' caches the frozen layers' output, so it needs 'unfreeze'")
        if self.views and not self.augment:
            raise ValueError("'views' are augmented pictures, but 'augment' is false")
        if self.frozen_epochs >= self.epochs:
            raise ValueError("'frozen_epochs' are part of 'epochs', so they must be fewer")
        return self


# The presets' `mobilenet`, so that its features are computed once for grouping and for training.
GROUPING = Candidate(architecture="mobilenetv3_large_100.ra_in1k", pooling="stages")


class Batch(Settings):
    queue: str
    job_definition: str
    staging: Annotated[str, Field(pattern=r"^s3://[^/]+")]
    attempts: Annotated[int, Field(ge=1, le=10)] = 5
    queue_timeout: Duration = "1h"
    poll: Duration = "15s"


class Compute(Settings):
    spark_master: Annotated[str, AfterValidator(_spark_master)] | None = None
    spark_conf: dict[str, str | int | float | bool] = {}
    spark_staging: Annotated[str, Field(pattern=r"^s3://[^/]+")] | None = None
    # Where machines share features: by default beside the DVC remote's files.
    feature_cache: Annotated[str, BeforeValidator(_cache_place)] = "remote"
    batch: Batch | None = None

    @model_validator(mode="after")
    def _no_secrets(self) -> Self:
        for key in self.spark_conf:
            if re.search(r"secret(?!s\.|KeyRef)|password|token$|access[._]?key", key, re.IGNORECASE):
                raise ValueError(f"'{key}' is a credential, and this file goes into Git: put it in spark-defaults.conf")
        return self


class Params(Settings):
    version: int = FORMAT
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    datasets: dict[Name, Dataset] = {}
    candidates: dict[Name, Candidate]
    budgets: dict[Annotated[str, AnyCase], Duration | None] = {}
    compute: Compute = Compute()
    notify: str | None = None

    def entrants(self, name: str) -> list[str]:
        """The candidates that a data set trains."""
        dataset = self.datasets[name]
        in_preset = [key for key, candidate in self.candidates.items() if dataset.preset in candidate.presets]
        return list(dict.fromkeys(dataset.only)) or ([HEAP_CANDIDATE] if dataset.is_few_shot else in_preset)

    def members(self, key: str) -> dict[str, Candidate]:
        """The backbones of other candidates that this one takes in, by their role."""
        names = {role: getattr(self.candidates[key], role) for role in MEMBERS}
        return {role: self.candidates[name].frozen() for role, name in names.items() if name}

    def racers(self, name: str) -> list[str]:
        """The entrants that must first do well on a sample."""
        if self.datasets[name].only:
            return []
        entrants = {key: self.candidates[key] for key in self.entrants(name)}
        racers = [key for key, each in entrants.items() if each.race and each.starts_pretrained and not each.refines]
        return racers if len(racers) > 1 or any(each.refines in racers for each in entrants.values()) else []

    def refinements(self, name: str) -> list[str]:
        """The entrants that are tried only if the racer that they refine leads."""
        return [key for key in self.entrants(name) if self.candidates[key].refines in self.racers(name)]

    def grouping_fit(self, name: str) -> str | None:
        """How pictures are fitted to the grouping network: as for a screen or partner that shares its features.

        None means no network. It is downloaded only for a data set whose candidates download theirs.
        """
        entrants = {key: self.candidates[key] for key in self.entrants(name)}
        if not self.datasets[name].split.network or all(
            e.weights or not e.starts_pretrained for e in entrants.values()
        ):
            return None
        sharing = (each.fit for key, each in entrants.items() if GROUPING.frozen() in self.members(key).values())
        return next((fit for fit in sharing if fit != "crop"), GROUPING.fit)

    def groups_with_network(self, name: str) -> bool:
        return self.datasets[name].split.searches and self.grouping_fit(name) is not None

    def budget(self, name: str) -> str | None:
        """The data set's own budget, or else its preset's."""
        dataset = self.datasets[name]
        if dataset.is_few_shot:
            return None
        if dataset.budget or dataset.only or self.compute.batch:
            return dataset.budget
        return self.budgets.get(dataset.preset)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.version != FORMAT:
            raise ValueError(f"version {self.version} is not format {FORMAT}, which this release reads")
        presets = sorted({preset for candidate in self.candidates.values() for preset in candidate.presets})
        for preset in self.budgets:
            if preset not in presets:
                raise ValueError(f"budgets: '{preset}' is not a preset; {suggestion(preset, presets)}")
        plain = [key for key, candidate in self.candidates.items() if not candidate.refines]
        for key, candidate in self.candidates.items():
            if candidate.refines and candidate.refines not in plain:
                raise ValueError(f"{key} cannot refine '{candidate.refines}'; {suggestion(candidate.refines, plain)}")
        for (key, candidate), role in itertools.product(self.candidates.items(), MEMBERS):
            if (member := getattr(candidate, role)) and member not in self.candidates:
                advice = suggestion(member, self.candidates)
                raise ValueError(f"'{member}' cannot be the {role} of {key} (null means none); {advice}")
        for name, dataset in self.datasets.items():
            if not dataset.only and dataset.preset not in presets:
                raise ValueError(f"'{dataset.preset}' is not a preset; {suggestion(dataset.preset, presets)}")
            for key in self.entrants(name):
                if key not in self.candidates:
                    raise ValueError(f"'{key}' is not a candidate; {suggestion(key, self.candidates)}")
            first, *others = (self.candidates[key] for key in self.entrants(name))
            if dataset.is_few_shot and (others or not first.is_solved or first.head_kind != "kernel"):
                raise ValueError(f"'{name}' is few-shot, so its 'only' takes one candidate, with a frozen kernel head")
            if sum(other.lower() == name.lower() for other in self.datasets) > 1:
                raise ValueError(f"two data sets are called '{name}' but for letter case")
        jobs = [f"{name}-{key}" for name in self.datasets for key in self.entrants(name)]
        if clash := next((job for job in jobs if jobs.count(job) > 1), None):
            raise ValueError(f"two training jobs would be called '{clash}'; rename a data set or a candidate")
        return self
