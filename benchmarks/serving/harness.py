"""lm-evaluation-harness through the server, against its own `hf` back end."""

import argparse
import json
from pathlib import Path

import lm_eval
import numpy as np
from lm_eval.tasks import TaskManager

import sharktank_like as stl
from benchmarks.serving.clients import OURS, started

QUESTIONS = {
    "The capital of France is": ["Paris", "Rome", "a large river"],
    "Water freezes at": ["zero degrees Celsius", "noon", "100 °C"],
    "The opposite of hot is": ["cold", "warm", "très chaud"],
    "A week has": ["seven days", "twelve months", "no days"],
    "Two plus three is": ["five", "23", "eleven"],
    "Bees make": ["honey", "milk", "電車"],
}
TASK = """
task: own_questions
dataset_path: json
dataset_kwargs: {{data_files: {{test: {path}}}}}
test_split: test
output_type: multiple_choice
doc_to_text: question
doc_to_choice: choices
doc_to_target: 0
metric_list: [{{metric: acc}}]
"""


def evaluate(folder: Path, back_end: str, **arguments: object) -> tuple[float, np.ndarray]:
    """The accuracy, and for each choice its log-likelihood and whether it is the greedy one."""
    tasks = TaskManager(include_path=str(folder), include_defaults=False)
    found = lm_eval.simple_evaluate(back_end, arguments, ["own_questions"], task_manager=tasks)
    scores = [s for sample in found["samples"]["own_questions"] for s in sample["filtered_resps"]]
    return found["results"]["own_questions"]["acc,none"], np.array(scores, float)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the task and the bundle")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    tasks, bundle = args.folder / "tasks", args.folder / "bundle"
    tasks.mkdir(parents=True, exist_ok=True)
    records = [{"question": text, "choices": choices} for text, choices in QUESTIONS.items()]
    (data := tasks / "questions.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tasks / "task.yaml").write_text(TASK.format(path=json.dumps(str(data))))
    stl.export_bundle(args.model, bundle, kv_cache_dtype="float32", exact=True)
    stl.compile_bundle(bundle)

    with started(*OURS, bundle, "--model-name", args.model) as server:
        url = f"http://127.0.0.1:{server.port}/v1/completions"
        our_accuracy, ours = evaluate(
            tasks, "local-completions", model=args.model, base_url=url, batch_size=4
        )
    accuracy, theirs = evaluate(tasks, "hf", pretrained=args.model, dtype="float32", device="cpu")
    difference, flags = np.abs(ours - theirs).max(0)
    print(f"accuracy: {our_accuracy:.3f} through the server, and {accuracy:.3f} with hf")
    print(f"{len(ours)} log-likelihoods differ by {difference:.1e} at most")
    print(f"they {'differ' if flags else 'agree'} on which choices are greedy")


if __name__ == "__main__":
    main()
