"""How the pieces of calibration text begin.

Each opening is long enough to hold a chat model to its kind of text. After a word or two, such a
model soon goes back to the voice of an assistant.
"""

_STORIES = (
    "Once upon a time, in a village by the sea, there",
    "CHAPTER IV.\n\nIt was nearly dark when Mr. Hale came down the lane, and",
    '"I never told him," she said. "Why would I?"\n\n"',
    "The ship's engines died. Kael grabbed the rail and",
    "My dearest sister,\n\nI have not had a line from you since",
    "Then the king sent his servants to the city, and they said to him,",
    "Sing, O goddess, of the sons of men, who",
    "And it came to pass in those days, that the people",
    "The wind is in the barley,\nThe moon is on the hill,\n",
    "ACT II. SCENE I.\n\nDUKE. What say'st thou, sirrah?\n",
    'The old man spoke to his sons, saying, "You shall not',
    "Blessed is he who walks in wisdom; for",
)
_PROSE = (
    "WASHINGTON (AP) - Officials said on Tuesday that",
    "Shares fell 3% after the company reported",
    "The visitors equalised in the 78th minute when",
    "In 1347, the armies of the empire crossed the river and",
    "The genus comprises about forty species, native to",
    "Abstract. We study the effect of",
    "A 54-year-old man presented with",
    "Section 12. No person shall, without the consent of",
    "The appellant contends that the trial court erred in",
    "It may be objected that the soul, being simple, cannot",
    "Fellow citizens: we are met today to",
    "Ingredients:\n- 2 cups",
    "I bought this last month and honestly",
    "lol yeah i tried that but",
    "Q: So what happened next?\nA: Well, um, we",
    "The road climbs north from the harbour, past",
    "He was born in 1921, the son of",
    "Remove the four screws and",
)
_TECHNICAL = (
    "Theorem 1. Let $f$ be a continuous function on",
    "Problem: A train travels 120 km in",
    "\\begin{equation}\n",
    "import os\nimport sys\n\n\ndef",
    "class Node:\n    def __init__(self,",
    "#include <stdio.h>\n\nstatic int",
    "export async function",
    "SELECT u.id, u.name FROM",
    "#!/bin/sh\nset -e\n",
    '{"id": 17, "name":',
    '<div class="',
    "| Year | Country |",
    "NAME\n    tar - an archiving utility\n\nOPTIONS\n",
    "This function returns a handle to the",
    "2019-03-02 11:42:07 ERROR",
)
_OTHER_LANGUAGES = (
    "Il était une fois, dans un petit",
    "Die Regierung hat am Montag",
    "La ciudad fue fundada en el",
    "今天上午，记者从有关部门获悉",  # noqa: RUF001
    "我们在实验中发现",
    "Это было в начале",
    "これは日本の",
)
OPENINGS = *_STORIES, *_PROSE, *_TECHNICAL, *_OTHER_LANGUAGES

REQUESTS = (
    "Tell me a story.",
    "Write a poem.",
    "Explain a scientific idea.",
    "Write a short program.",
    "Pose and solve a math problem.",
    "Give me some advice.",
    "Describe a historical event.",
    "Write an email.",
    "Compare two cities in a table.",
    "Hello!",
    "请介绍一下你自己。",
)
