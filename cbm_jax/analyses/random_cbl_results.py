"""What a study of random concept layers finds. `to_json` gives what `theory.json` holds."""

from dataclasses import asdict, dataclass, field

from cbm_jax.data.origin import Json


@dataclass(frozen=True)
class ErrorRow:
    """The mean squared error with which `k` random concepts imitate the classifier."""

    k: int
    simulated: float
    standard_error: float  # of `simulated`
    predicted: float  # by the closed form
    bound: float  # the VLG-CBM paper's


@dataclass(frozen=True)
class NeededRow(ErrorRow):
    """The smallest `k` whose predicted error is within the share `error` of the variance."""

    error: float
    k_by_bound: int  # the smallest by the paper's bound


@dataclass(frozen=True, kw_only=True)
class ErrorStudy:
    """The errors of imitating one classifier, from features of this `dimension` and `rank`."""

    dimension: int
    rank: int
    outputs: int
    variance: float  # of the classifier's outputs, summed: the error with no concept at all
    draws: int
    seed: int
    errors: list[ErrorRow]
    needed: list[NeededRow]


@dataclass(frozen=True)
class WidthRow:
    """The test accuracy that a random layer of `width` concepts allows."""

    width: int
    imitation: float  # of the best imitation of the dense probe
    heads: Json  # of the sparse heads, laid out as in `metrics.json`


@dataclass(frozen=True)
class ImitatedProbe:
    """The test accuracy and the penalty λ of the dense probe that stood for the classifier."""

    accuracy: float
    lam: float


@dataclass(frozen=True, kw_only=True)
class TheoryResult:
    """The result of `cbm theory`.

    Attributes:
        source: where the features or their covariance came from.
        weights: the file of the classifier. With neither this nor `probe`, the errors are the mean
            over all classifiers of unit length.
    """

    source: str
    errors: ErrorStudy
    weights: str | None = None
    probe: ImitatedProbe | None = None
    widths: list[WidthRow] = field(default_factory=list)

    def to_json(self) -> Json:
        content: Json = {"source": self.source, "weights": self.weights}
        if self.probe:
            content["probe"] = asdict(self.probe)
        content |= asdict(self.errors)
        if self.widths:
            content["widths"] = [
                {"width": row.width, "imitation": row.imitation} | row.heads for row in self.widths
            ]
        return content
