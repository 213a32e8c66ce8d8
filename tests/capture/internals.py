"""For tests of states that the public interface cannot show or bring about."""


def context_of(profiler):
    return profiler._source.context
