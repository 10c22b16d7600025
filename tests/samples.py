"""Small invented data sets, in the published forms."""

import csv
import json
from pathlib import Path


def locomo(path="locomo.json", change=None):
    def turn(speaker, text, **more):
        return {"speaker": speaker, "dia_id": "D", "text": text, **more}

    sample = {
        "sample_id": "conv-1",
        "conversation": {
            "speaker_a": "Ysolde",
            "speaker_b": "Oddick",
            "session_10_date_time": "noon on 2 June, 2031",
            "session_10": [turn("Oddick", "The boat is late.", blip_caption="a grey heron")],
            "session_2_date_time": "dusk on 9 March, 2031",
            "session_2": [turn("Ysolde", "I lit the lamp."), turn("Oddick", "I saw it at sea.")],
            "session_11_date_time": "a date with no dialogue",
        },
        "observation": {"session_2_observation": "SECRET"},
        "session_summary": {"session_2_summary": "SECRET"},
        "event_summary": {"events_session_2": "SECRET"},
        "qa": [
            {"question": "What was lit and seen?", "answer": "lamp, light", "category": 1},
            {"question": "When was the lamp lit?", "answer": 2031, "category": 2},
            {"question": "Is Oddick a sailor?", "answer": "Yes; he was at sea", "category": 3},
            {"question": "What is late?", "answer": "the boat", "category": 4},
            {"question": "What did Oddick light?", "adversarial_answer": "the lamp", "category": 5},
        ],
    }
    if change:
        change(sample)
    Path(path).write_text(json.dumps([sample]))
    return path


def mmlu(folder="mmlu", header=False):
    for subject in ("lamp_keeping", "tides"):
        for split, count in (("dev", 5), ("test", 6)):
            path = Path(folder, split, f"{subject}_{split}.csv")
            path.parent.mkdir(parents=True, exist_ok=True)
            rows = [
                [f'{split} {subject} {n}, or\n"{n * 7}"?', "oil", "None", n, "wick " * n, n % 4]
                for n in range(count)
            ]
            if header:
                rows.insert(0, ["question", "choice0", "choice1", "choice2", "choice3", "answer"])
            else:
                rows = [[*row[:5], "ABCD"[row[5]]] for row in rows]
            with path.open("w", newline="") as file:
                csv.writer(file).writerows(rows)
    return folder
