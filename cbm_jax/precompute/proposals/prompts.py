"""What a language model is asked about a class."""

from typing import NamedTuple

Messages = list[dict[str, str]]

_FORM = "Answer with a list of up to {most} items, each of one to four words, and nothing else."


class Question(NamedTuple):
    text: str
    most: int
    examples: dict[str, str]  # the items of a good answer, by class


QUESTIONS = {
    "features": Question(
        'Which visible parts, colours, shapes and textures identify "{}" in a photo?',
        8,
        {
            "accordion": "pleated bellows|rows of round buttons|piano keys|leather straps|"
            "a boxy case|a glossy finish",
            "walrus": "long ivory tusks|wrinkled brown skin|bristly whiskers|broad flippers|"
            "a bulky body|small eyes",
        },
    ),
    "surroundings": Question(
        'What else is often in a photo of "{}"?',
        5,
        {
            "accordion": "a street musician|sheet music|a stage|folk dancers",
            "walrus": "ice floes|a rocky shore|cold sea water|snow",
        },
    ),
    "categories": Question(
        'Which broader categories does "{}" belong to?',
        3,
        {
            "accordion": "musical instrument|keyboard instrument",
            "walrus": "marine mammal|animal",
        },
    ),
}


def conversation(kind: str, name: str, subject: str | None = None) -> Messages:
    """Two solved examples, then the question. Some chat templates refuse a system message."""
    question = QUESTIONS[kind]

    def asking(about: str, lead: str = "") -> dict[str, str]:
        text = f"{lead}{question.text.format(about)} {_FORM.format(most=question.most)}"
        return {"role": "user", "content": text}

    messages = []
    for example, items in question.examples.items():
        answer = "\n".join(f"- {item}" for item in items.split("|"))
        messages += [asking(example), {"role": "assistant", "content": answer}]
    return [*messages, asking(name, f"The next photos are of {subject}. " if subject else "")]
