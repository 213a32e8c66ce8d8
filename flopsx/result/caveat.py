"""What a profile could not measure, or how it must be read."""

from dataclasses import dataclass

# The kind of a caveat that is only a sentence.
PLAIN = "note"
# The kind of a caveat about work that ran but is in no op's row.
HIDDEN_WORK = "hidden work"
KERNEL_RECORDS_ENDED = "kernel records ended"
# The kind of a caveat that counts the recompiles of one function.
RECOMPILES = "recompiles"


@dataclass(frozen=True, slots=True)
class Caveat:
    """A sentence for the reader, with the `count` of things that it concerns and one `subject`."""

    kind: str
    count: int | None
    subject: str | None
    text: str


@dataclass(frozen=True, slots=True)
class Kind:
    """A kind of caveat with the template of its sentence. Calling a kind makes a caveat."""

    name: str
    sentence: str

    def __call__(self, subject: str | None = None, count: int | None = None) -> Caveat:
        return Caveat(self.name, count, subject, self.sentence.format(subject=subject, count=count))
