"""Small pipelines whose data comes from Python."""

from pipeflow import fn, pipeline_def

END = "end"


def streaming(source, settings=None, **options):
    settings = {"batch_size": 3, "num_threads": 2, "seed": 0} | (settings or {})
    return pipeline_def(lambda: fn.external_source(source, **options), **settings)()


def counting(length):
    """A source of single samples, which are their own indices."""

    def sample(info):
        if info.idx_in_epoch >= length:
            raise StopIteration
        return info.idx_in_epoch

    return sample


def runs(pipe, count):
    """The first output of `count` runs, with `END` and a reset where the source ends. It works for DALI too."""
    results = []
    for _ in range(count):
        try:
            results.append(pipe.run()[0].as_array().tolist())
        except StopIteration:
            results.append(END)
            pipe.reset()
    return results


def lists(loader):
    return [batch.tolist() for batch in loader]
