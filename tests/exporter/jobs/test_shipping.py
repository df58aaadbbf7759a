import json
import threading
from functools import partial

import torch

from llmc.compiler.ir import Graph, Node
from llmc.compiler.progress import Progress
from llmc.compiler.weights import ArrayWeight, Grid, HalfWeight, RoundedWeight, Weight, concat_rows, slice_rows
from llmc.compiler.work_cache import WorkCache
from llmc.exporter.jobs import run_jobs
from llmc.exporter.jobs.shipping import SideFiles, pack
from llmc.inputs.options import make_options
from llmc.targets.base import Job


class Local(Weight):
    """Cannot be pickled, and notes each read."""

    tile_rows = 4

    def __init__(self, seed, shape=(10, 44)):
        self.seed, self.shape, self.name = seed, shape, f"local{seed}"
        self.lock, self.reads = threading.Lock(), []

    def read_rows(self, start, stop):
        self.reads.append((start, stop))
        return torch.randn(self.shape, generator=torch.Generator().manual_seed(self.seed))[start:stop]

    def identity(self):
        return (self.seed,)


def test_a_worker_sees_the_same_weights(tmp_path):
    table = RoundedWeight(Local(0), Grid(4, 32))
    weights = [table, table, slice_rows(table, 3, 9), concat_rows([table, RoundedWeight(Local(1), table.grid)])]
    weights += [HalfWeight(Local(2)), Local(3, (5, 2, 3)), ArrayWeight(torch.tensor(2.5))]
    node = Node("input", attrs={"shape": (44,)})
    for _ in range(2000):
        node = Node("neg", (node,))
    graph = Graph(Node("linear", (node,), weights={"weight": table}))

    def describe(weights, graph):
        from llmc.compiler.weights import QuantizedWeight, origin

        return graph.key, [
            (
                (weight.name, weight.bits, weight.shape, weight.key, weight.storage, weight.nbytes),
                (weights.index(origin(weight)[0]), origin(weight)[1], weight is graph.output.weight),
                weight.read().tolist(),
                isinstance(weight, QuantizedWeight) and [part.tolist() for part in weight.read_quantized(2, 5)],
            )
            for weight in weights
        ]

    def work(weights, graph, folder):
        import sys

        assert "transformers" not in sys.modules
        (folder / "seen").write_text(json.dumps(describe(weights, graph)))

    job = Job("look", partial(work, weights, graph), ("seen",), isolated=True)
    with WorkCache() as cache:
        run_jobs("onnx", [job], tmp_path, make_options(model="m"), 1, cache, Progress())
    assert (tmp_path / "seen").read_text() == json.dumps(describe(weights, graph))


def test_jobs_share_a_side_file_that_is_written_in_tiles_and_goes_after_the_last(tmp_path):
    weight = Local(0)
    shipments = [pack(partial(print, slice_rows(weight, *rows))) for rows in ((0, 5), (5, 10))]
    assert weight.reads == []
    files = SideFiles(tmp_path, shipments)
    for shipment in shipments:
        assert [files.path(*item).stat().st_size for item in shipment.weights.items()] == [weight.nbytes]
        files.release(shipment)
    assert weight.reads == [(0, 4), (4, 8), (8, 10)]
    assert list(tmp_path.iterdir()) == []
