"""Everything that the rules know of one operator. Facts never change once they are gathered."""

from collections.abc import Mapping
from enum import Enum, auto

from msgspec import Struct

from adump.analysis.compare.comparison import Basis, Comparison
from adump.analysis.compare.results import TensorResult
from adump.analysis.verdict.causes import Cause, Origin
from adump.analysis.verdict.results import Against, Verdict
from adump.model.flow import Trace
from adump.model.records import CallSite, DeviceInfo, ExceptionInfo, Status, Task
from adump.model.traits import Traits


class Pairing(Enum):
    ALONE = auto()  # there is no other dump
    PAIRED = auto()
    ONLY_ACTUAL = auto()
    ONLY_EXPECTED = auto()
    OWN_DATA = auto()  # across ranks: no other rank read the same data


class Subject(Struct, frozen=True):
    """Which operator this is. Each field is the `OpResult`'s of the same name."""

    index: int | None
    type: str
    name: str
    expected_index: int | None
    paired_by: str
    step: int
    rank: int | None
    position: int
    parent: int | None
    module: str
    task: Task | None
    call_site: CallSite | None
    exception: ExceptionInfo | None
    variables: Mapping[str, str] = {}
    device_infos: tuple[DeviceInfo, ...] = ()


class Check(Struct, frozen=True):
    """An operator's results compared with one thing. At most one of `passed` and `failed` holds."""

    against: Against | None = None
    results: tuple[TensorResult, ...] = ()
    passed: bool = False
    failed: bool = False
    cause: Cause | None = None  # why it has neither outcome, or failed with no results to show

    @property
    def identical(self) -> bool:
        return self.passed and all(result.comparison.identical for result in self.results)

    @property
    def wrong(self) -> list[Comparison]:
        return [result.comparison for result in self.results if not result.comparison.passed]


class Logic(Enum):
    """What evaluating both runs in float64 showed of the region that an operator is in."""

    AGREES = auto()
    DIFFERS = auto()  # and this operator stands for the region
    OTHER_INPUT = auto()  # it is the first to read an input that the runs do not share
    GROWN = auto()  # it agrees, but wrote a result of the run that is far off as recorded
    UNKNOWN = auto()  # it cannot be evaluated; its region's error did not grow


class Standing(Struct, frozen=True):
    """An operator's part in the comparison of two programs."""

    logic: Logic
    cause: Cause | None = None
    check: Check = Check()  # the evaluated results that differ
    module: str | None = None  # the one at fault, if that is not the operator's own
    variable: str = ""  # the parameter, gradient or state that the faulty region ends in
    reads: tuple[int, ...] = ()  # the operators that wrote its inputs
    origin: Origin | None = None  # the fault that spoils its results, if they end a faulty region
    far_off: bool = False  # some result of the run is, so rounding alone may not be all


class DifferingInput(Struct, frozen=True):
    """An input that is not the same in both runs."""

    label: str
    trace: Trace
    comparison: Comparison

    @property
    def beyond_tolerance(self) -> bool:
        return not self.comparison.passed and self.comparison.basis is not Basis.NOTHING


class Upstream(Struct, frozen=True):
    """What the verdicts of other operators mean for this one. Each is a cause, where it holds."""

    inputs: Cause | None = None  # an input differs by more than rounding
    arguments: Cause | None = None  # each changed argument is a wrong result of another operator
    inside: Cause | None = None  # an operator that ran inside this one is at fault
    earlier: Cause | None = None  # an earlier operator went wrong, on any rank
    region: Cause | None = None  # by its `Standing`, its data comes from a fault


class Contents(Struct, frozen=True):
    """Hashes of what an operator was given, and of what it gave."""

    call: int
    results: int


class Facts(Struct, frozen=True):
    """A check that was not needed, or not possible, has neither passed nor failed."""

    subject: Subject
    pairing: Pairing
    traits: Traits
    status: Status = Status.OK
    partner_status: Status = Status.OK
    capture_stopped: bool = False
    damage: str = ""
    error: str = ""  # why a check could not be made; the diff then exits with status 2
    reference: Check = Check()  # its results against its reference, on its own inputs
    partner: Check = Check()  # its results against those of its partner in the other dump
    partner_reference: Check = Check()  # the partner's results against the partner's reference
    poison: Check = Check()
    optimised: Check = Check()  # its outputs as they were with the model's optimiser on
    inputs: tuple[DifferingInput, ...] = ()
    changed: Cause | None = None  # its type or arguments are not its partner's
    changed_numbers: tuple[tuple[str, ...], ...] = ()  # see `differences.changed_numbers`
    same_call: bool = False  # as its partner, so that one reference speaks for both
    has_outputs: bool = True
    unstored: tuple[str, ...] = ()  # parts of its result, or its partner's, that the dump lacks
    user_tolerance: bool = False
    unit: float = 0.0  # the unit roundoff of its precision
    written: tuple[Trace, ...] = ()  # its results
    contents: Contents | None = None
    notes: tuple[str, ...] = ()
    standing: Standing | None = None  # only if the runs were compared as programs
    upstream: Upstream = Upstream()


class Decision(Struct, frozen=True):
    """What a rule returns. `shown` is the check whose figures the report gives."""

    verdict: Verdict
    cause: Cause | None = None
    shown: Check = Check()
    notes: tuple[str, ...] = ()
