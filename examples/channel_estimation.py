"""Find a fault in a streaming 5G receiver, and prove that it is the only one.

Slots stream in and are batched. A switch picks 2 or 4 reference symbols; the channel is estimated
on those, interpolated over the slot and equalised. One branch gets a faulty kernel.

    python examples/channel_estimation.py [FOLDER]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import adump
from adump.kernels import interp_with_coeff, linear_coefficients
from adump.runtime import CountBatch, Executor, Graph, Message, replay

SLOTS, BATCH, SYMBOLS, SUBCARRIERS = 30, 8, 14, 96
POSITIONS = {2: [2, 11], 4: [2, 5, 8, 11]}
PILOT = (1 + 1j) / 2**0.5
NOISE_VARIANCE = 0.004


def reference_symbols(slot):
    """The terminal speeds up in every other batch, and then sends more reference symbols."""
    return 4 if slot // BATCH % 2 else 2


def transmit(slot):
    """One slot's QPSK grid, as sent and as received through two fading paths."""
    random = np.random.default_rng(slot)
    sent = PILOT * 1j ** random.integers(4, size=(SYMBOLS, SUBCARRIERS))
    sent[POSITIONS[reference_symbols(slot)]] = PILOT
    symbol, subcarrier = np.ogrid[:SYMBOLS, :SUBCARRIERS]
    doppler = 0.01 * reference_symbols(slot)  # cycles per symbol
    channel = sum(
        gain * np.exp(2j * np.pi * (random.random() + way * doppler * symbol - delay * subcarrier))
        for gain, way, delay in [(0.8, 1, 0.0), (0.6, -1, 0.03)]
    )
    noise = random.normal(size=(SYMBOLS, SUBCARRIERS, 2)) @ [1, 1j] * (NOISE_VARIANCE / 2) ** 0.5
    return sent, (channel * sent + noise).astype(np.complex64)


def messages():
    for slot in range(SLOTS):
        if slot % BATCH == 0:
            yield Message(reference_symbols(slot) == 2, input="slow")
        yield Message(transmit(slot)[1], id=slot, input="slots")


def estimate(slots, positions):
    return slots[:, positions] / PILOT


def equalise(slots, channel):
    return slots * channel.conj() / (np.abs(channel) ** 2 + NOISE_VARIANCE)


def faulty_interp(x, coefficient):
    """Splits the batch over cores of four slots each, but never advances its offset."""
    out = np.zeros((len(x), SYMBOLS, SUBCARRIERS), x.dtype)
    offset = 0
    for _core in range(len(x) // 4):
        rows = slice(offset, offset + 4)
        out[rows] = coefficient[rows] @ x[rows]
    return out


def receive(path, interp4):
    """Run the receiver under capture, with this kernel on the branch of 4 reference symbols."""
    graph = Graph("receiver")
    graph.input("slots", CountBatch(BATCH, padding=True))
    graph.input("slow")
    graph.switch("pattern", "slow", ["estimate2", "estimate4"], priority=0)
    fixed = {}
    for count, interp in [(2, interp_with_coeff), (4, interp4)]:
        positions, weights = POSITIONS[count], graph.input(f"weights{count}")
        fixed[weights] = linear_coefficients(positions, BATCH, symbols=range(SYMBOLS))
        known = graph.add(
            f"estimate{count}", estimate, "slots", attrs={"positions": positions}, priority=1
        )
        graph.add(f"interp{count}", interp, [known, weights], type="InterpByCoeff", priority=2)
    graph.merge("channel", ["interp2", "interp4"], priority=3)
    graph.add("equalise", equalise, ["slots", "channel"], priority=4, stream=1)
    with adump.capture(path):
        for _ in Executor(graph).stream(messages(), fixed):
            pass


def symbol_error_rate(path):
    """Over all data symbols, from the equaliser's outputs in a dump."""
    wrong = []
    with adump.open(path) as dump:
        for output in (op.outputs[0] for op in dump.ops if op.name == "equalise"):
            for slot, grid in zip(output.batch.messages, output.numpy(), strict=False):
                decided = (np.sign(grid.real) + 1j * np.sign(grid.imag)) / 2**0.5
                errors = ~np.isclose(decided, transmit(slot)[0])
                wrong.append(np.delete(errors, POSITIONS[reference_symbols(slot)], axis=0).ravel())
    return np.concatenate(wrong).mean()


def main(folder):
    good, faulty, replayed = (folder / f"{name}.h5" for name in ("good", "faulty", "replayed"))
    receive(good, interp_with_coeff)
    receive(faulty, faulty_interp)
    culprit = adump.diff(faulty).first_fault
    print(f"first fault: op {culprit.index}, {culprit.name}")
    replay(faulty, replayed, use_reference=culprit.name, kernels={"equalise": equalise})
    for path in (good, faulty, replayed):
        print(f"symbol error rate of {path.name:<12} {symbol_error_rate(path):7.2%}")
    print(f"to see which slots it hit: adump diff {faulty}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp(prefix="adump-channel-")))
