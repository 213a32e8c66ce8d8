"""Joins the ranks' caveats, and says on which ranks each was found."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from flopsx.result.caveat import PLAIN, Caveat, Kind
from flopsx.result.profile import ProfileData
from flopsx.result.ranks import describe_ranks

_MOST_NOTES = 20

_UNEVEN_STEPS = Kind(
    "uneven steps",
    "The ranks observed different numbers of steps, from {subject} to {count}. Totals cover "
    "what each observed, and ranks are compared by their time per step.",
)
_MORE_NOTES = Kind("more notes", "The ranks' own profiles have {count:,} more notes.")


def joined_caveats(heads: Mapping[int, ProfileData]) -> Iterator[Caveat]:
    """The most common caveats. Each kind keeps at least one, since programs look for kinds."""
    fewest, most = (pick(head.steps for head in heads.values()) for pick in (min, max))
    if fewest != most:
        behind = describe_ranks(rank for rank, head in heads.items() if head.steps == fewest)
        yield _UNEVEN_STEPS(f"{fewest} ({behind})", most)

    by_text: dict[str, Caveat] = {}
    ranks: defaultdict[str, set[int]] = defaultdict(set)
    for rank, head in sorted(heads.items()):
        for caveat in head.caveats:
            if by_text.setdefault(caveat.text, caveat).kind == PLAIN:
                by_text[caveat.text] = caveat
            ranks[caveat.text].add(rank)
    commonest = sorted(by_text.values(), key=lambda caveat: -len(ranks[caveat.text]))
    kept = set({caveat.kind: caveat for caveat in reversed(commonest)}.values())
    others = [caveat for caveat in commonest if caveat not in kept]
    kept.update(others[: max(0, _MOST_NOTES - len(kept))])
    for caveat in filter(kept.__contains__, commonest):
        if len(ranks[caveat.text]) == len(heads):
            yield caveat
        else:
            yield replace(caveat, text=f"On {describe_ranks(ranks[caveat.text])}: {caveat.text}")
    if more := len(commonest) - len(kept):
        yield _MORE_NOTES(count=more)
