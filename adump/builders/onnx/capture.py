"""Capturing an ONNX model: node by node, and then with the optimiser on."""

import importlib
import tempfile
from collections.abc import Mapping
from pathlib import Path

from adump.builders.recorder import Recorder
from adump.builders.settings import Mode
from adump.model.errors import AdumpError


class OnnxRun:
    """One run of a model. The constructor checks the model, the provider and the inputs."""

    def __init__(
        self,
        model: Path,
        inputs: Path | None,
        provider: str | None,
        seed: int,
        dims: Mapping[str, int],
    ) -> None:
        for package in ("onnx", "onnxruntime"):
            try:
                importlib.import_module(package)
            except ImportError as error:
                raise AdumpError(
                    f"running {model} needs {package}: pip install 'adump[onnx]'"
                ) from error
        from adump.builders.onnx.inputs import model_inputs
        from adump.builders.onnx.model import OnnxModel
        from adump.builders.onnx.session import NodeRunner

        loaded = OnnxModel(model)
        if not loaded.graph.nodes:
            raise AdumpError(f"{model} has no nodes: it is empty, or not an ONNX model")
        self._runner = NodeRunner(loaded, provider, seed)
        self._inputs = model_inputs(loaded, inputs, seed, dims)
        self._facts = {
            "model": str(model),
            "inputs": str(inputs) if inputs else None,
            "provider": self._runner.provider,
            "seed": seed,
        }

    def record(self, recorder: Recorder, optimised: str = "outputs") -> None:
        """Run every node. A node that fails is recorded as failed, and raises an `AdumpError`.

        `optimised` says what to record of the optimised run: "outputs", "nodes" too, or "off".
        """
        from adump.builders.onnx.optimised import OptimisedRun
        from adump.builders.onnx.plain_run import PlainRun
        from adump.builders.onnx.recording import Recording

        recorder.annotate({"onnx": self._facts})
        # Only a full dump has the values that the optimised run is judged on.
        if optimised == "off" or (optimised != "nodes" and recorder.settings.mode is not Mode.FULL):
            Recording(self._runner, recorder, None).run(self._inputs)
            return
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as file:
            plain = PlainRun(file)
            Recording(self._runner, recorder, plain).run(self._inputs)
            if plain.error:
                why = f"{tempfile.gettempdir()} cannot hold its values ({plain.error.strerror})"
                recorder.unrecorded(f"the optimised run, since {why}; set TMPDIR to another folder")
            else:
                run = OptimisedRun(self._runner, self._inputs, plain, recorder)
                run.record(Path(folder), with_nodes=optimised == "nodes")
