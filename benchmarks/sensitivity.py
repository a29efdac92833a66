"""How well `sensitivity` ranks layers: against the KL divergence with each quantized alone."""

import argparse
import time
from dataclasses import replace

import torch

import sharktank_like as stl
from sharktank_like.models.decoder import Model
from sharktank_like.quantization.passes import Weights, logits_of
from sharktank_like.quantization.subgraphs import Sample, subgraphs_of
from sharktank_like.support.files import read_text

HOST = torch.device("cpu")


@torch.no_grad()
def each_alone(model: Model, quantized: Model, tokens: list[int]) -> dict[str, float]:
    """Each run begins at the layer's own block, from the float model's stream."""
    *blocks, head = subgraphs_of(model.decoder)
    floats, rounded = Weights(model, torch.float32), Weights(quantized, torch.float32)
    thetas, head_theta = [floats(block) for block in blocks], floats(head)

    def predictions(sample: Sample, first: int, theta: stl.Theta) -> torch.Tensor:
        for block, own in zip(blocks[first:], [theta, *thetas[first + 1 :]], strict=True):
            sample = replace(sample, stream=block.run(sample, own, HOST)[0])
        return logits_of(model, head_theta, sample.stream).log_softmax(-1)

    sample, costs = Sample.of(model, tokens), {}
    exact = predictions(sample, 0, thetas[0])
    probabilities = exact.exp()
    for index, block in enumerate(blocks):
        changed = rounded(block)
        for node in (reader for shared in block.inputs for reader in shared.readers):
            got = predictions(sample, index, stl.Theta(thetas[index].tree | {node: changed(node)}))
            costs[block.prefix + node] = -float(got.sub_(exact).mul_(probabilities).sum())
        sample.stream = block.run(sample, thetas[index], HOST)[0]
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="to measure each layer on")
    parser.add_argument("--calibration", help="for the estimate (default: the model's own samples)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--schemes", nargs="+", default=["int4", "fp8"])
    parser.add_argument("--tokens", type=int, default=256)
    args = parser.parse_args()

    dataset = stl.load(args.model)
    model, sizes = Model.of(dataset), {"calibration_samples": 8, "calibration_length": 256}
    tokens = model.tokenizer.encode(read_text(args.text)[: 10 * args.tokens], special_tokens=False)
    print("| Scheme | Rank correlation | Estimated sum | Measured sum | CPU-seconds |")
    for scheme in args.schemes:
        start = time.process_time()
        result = stl.sensitivity(dataset, scheme, calibration=args.calibration, **sizes)
        seconds, quantized = time.process_time() - start, Model.of(stl.quantize(dataset, scheme))
        costs = each_alone(model, quantized, tokens[: args.tokens])
        pairs = torch.tensor(
            [(layer.kl, costs[layer.name] / args.tokens) for layer in result.layers]
        )
        correlation = torch.corrcoef(pairs.T.argsort().argsort().float())[0, 1]
        estimated, measured = pairs.sum(0)
        print(
            f"| `{scheme}` | {correlation:.2f} | {estimated:.4f} | {measured:.4f} "
            f"| {seconds:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
