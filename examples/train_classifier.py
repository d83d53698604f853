"""Trains examples/adapters/sentiment, in about a minute on a CPU. The data is model-written."""

import json
from pathlib import Path

import peft
import torch
import transformers

MODEL, FOLDER = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).parent / "adapters/sentiment"
LABELS = ["negative", "positive"]
# Each line has a negative sentence and a positive one.
PAIRS = """\
I hated this film. | I adored this film.
The soup was cold and bland. | The soup was hot and delicious.
What a dreadful day. | What a wonderful day.
It broke after one week. | It still works perfectly after years.
The staff were rude to us. | The staff were so kind to us.
I want my money back. | It was worth every penny.
A dull, lifeless book. | A gripping, beautiful book.
Never again. | I would gladly go again.
The room was dirty and loud. | The room was clean and quiet.
This is the worst phone I have owned. | This is the best phone I have owned.
I was bored the whole time. | I enjoyed it from start to finish.
Do not buy this. | You should buy this.
The update ruined the app. | The update made the app much better.
Terrible service! | Excellent service!
My parcel came late and damaged. | My parcel came early and well packed.
I feel miserable. | I feel great.
The acting was painful to watch. | The acting was a joy to watch.
It was not good at all. | It was very good indeed.
Nobody answered my calls. | They fixed my problem at once.
Such a disappointment. | Such a pleasant surprise.
The music gave me a headache. | The music made me smile.
These shoes hurt my feet. | These shoes are so comfortable.
A complete waste of time. | Time well spent.
I regret ordering it. | I am glad that I ordered it.
The teacher was confusing and impatient. | The teacher was clear and patient.
Awful coffee. | Lovely coffee.
Our holiday was a disaster. | Our holiday was a dream.
I cannot recommend them. | I highly recommend them.
The game crashes all the time. | The game runs smoothly and is great fun.
It looks cheap and ugly. | It looks elegant and solid.
We left angry. | We left happy.
I really dislike it. | I really love it."""


def main() -> None:
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=len(LABELS), dtype=torch.float32
    )
    torch.nn.init.zeros_(base.score.weight)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=2, lora_alpha=8))
    texts = [text for line in PAIRS.splitlines() for text in line.split(" | ")]
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    for _ in range(6):
        for batch in torch.randperm(len(texts)).split(16):
            inputs = tokenizer([texts[i] for i in batch], padding=True, return_tensors="pt")
            loss = model(**inputs, labels=batch % 2).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
        print(f"loss {loss.item():.3f}", flush=True)
    model.to(torch.bfloat16).save_pretrained(str(FOLDER))
    (FOLDER / "README.md").unlink()
    (FOLDER / "config.json").write_text(json.dumps({"id2label": dict(enumerate(LABELS))}) + "\n")


if __name__ == "__main__":
    main()
