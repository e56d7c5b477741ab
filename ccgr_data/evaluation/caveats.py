"""How a test set differs from the whole one, on which scores are published."""

from collections.abc import Iterator

import numpy as np

from ccgr_data.catalog.probes import grid_caveat, mini_caveat
from ccgr_data.datasets.protocol import matching
from ccgr_data.evaluation.test_set import TestSet, some

#: The share of a known number of sequences that a whole test set has: modalities differ by a few.
_MIN_SHARE = 0.95
#: The share of its subjects x conditions x views that a whole one fills. Real datasets have holes.
_MIN_FILL = 0.85


def caveat_of(test_set: TestSet) -> str | None:
    """Every difference, in words. None if there is none."""
    protocol, reasons = test_set.protocol, [test_set.protocol.caveat, *test_set.lacking]
    if test_set.one_probe and protocol.scoring in ("retrieval", "cross-view"):
        reasons.append("one probe a subject is this library's own protocol")
    if not test_set.is_ccgr:
        reasons += [
            *_conditions(test_set),
            *_size(test_set),
            *_views(test_set),
            *_unenrolled(test_set),
        ]
    elif protocol.scoring != "retrieval":
        reasons.append(grid_caveat(test_set.codes))
    elif not any(reasons):
        reasons.append(mini_caveat(test_set.codes, len(test_set.probe_sets[0].gallery)))
    return "; ".join(filter(None, reasons)) or None


def _conditions(test_set: TestSet) -> Iterator[str]:
    present = [test_set.space.conditions[number] for number in np.unique(test_set.conditions)]
    if absent := [one for one in test_set.protocol.patterns() if not matching(present, [one])]:
        yield f"no sequence has the condition(s) {', '.join(absent)}"


def _size(test_set: TestSet) -> Iterator[str]:
    """Missing subjects, and missing walks of those who are there."""
    protocol, count, subjects = test_set.protocol, len(test_set.codes), _subjects(test_set)
    yield from filter(None, [subjects])
    if protocol.sequences and not subjects:
        if count < _MIN_SHARE * protocol.sequences:
            yield f"{count:,} sequences, where the test set has about {protocol.sequences:,}"
    elif (
        protocol.scoring == "cross-view"
        and protocol.probes
        and (fill := _fill(test_set)) < _MIN_FILL
    ):
        yield f"{1 - fill:.0%} of these subjects' walks are missing"


def _subjects(test_set: TestSet) -> str | None:
    present, whole = set(test_set.subject_names), test_set.protocol.subjects
    if isinstance(whole, int):
        is_whole = len(present) == whole
        return None if is_whole else f"{len(present):,} subjects, where the test set has {whole:,}"
    named = set(whole or test_set.lists.test)
    if named and (others := present - named):
        return f"{len(others):,} of the {len(present):,} subjects are outside the usual test set"
    if named > present:
        return f"a subset with {len(present):,} of the {len(named):,} test subjects"
    return None


def _fill(test_set: TestSet) -> float:
    """Each walk should have every view, and each subject the conditions that are named in full."""
    names = test_set.space.conditions
    walks = np.unique(np.stack([test_set.subjects, test_set.conditions]), axis=1)
    is_named = np.isin(names, test_set.protocol.patterns())
    required = np.count_nonzero(is_named[np.unique(test_set.conditions)])
    expected = required * len(test_set.subject_names) + np.count_nonzero(~is_named[walks[1]])
    filled = np.unique(np.stack([test_set.subjects, test_set.conditions, test_set.views]), axis=1)
    return float(filled.shape[1] / (expected * len(np.unique(test_set.views))))


def _views(test_set: TestSet) -> Iterator[str]:
    """A view without probes or a gallery drops its pairs of views from the mean."""
    protocol, present = test_set.protocol, np.unique(test_set.views)
    if protocol.views and len(present) != protocol.views:
        yield f"{len(present)} views, where the test set has {protocol.views}"
    for name, probes, gallery in test_set.probe_sets if protocol.scoring == "cross-view" else ():
        for side, numbers in (("probes", probes), ("gallery", gallery)):
            if len(empty := np.setdiff1d(present, test_set.views[numbers])):
                views = some(test_set.view_names[empty].tolist())
                yield f"{name or 'the test set'} has no {side} in the view(s) {views}"


def _unenrolled(test_set: TestSet) -> Iterator[str]:
    """Such probes are misses across views, and are skipped under retrieval."""
    for name, probes, gallery in test_set.probe_sets:
        share = np.isin(test_set.subjects[probes], test_set.subjects[gallery]).mean()
        if share < _MIN_FILL:
            yield f"the gallery lacks the subjects of {1 - share:.0%} of {name or 'the'} probes"
