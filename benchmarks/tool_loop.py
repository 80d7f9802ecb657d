"""Runs the Agents SDK's loop against a server, and counts the answers that use a tool's result.

No model can guess what these tools return. The wording of results was chosen on the set `tuning`,
so only `held-out` measures it. The tasks and their facts are model-written. An answer counts if it
has no tags, and holds all of its task's facts.
"""

import argparse
import asyncio
import re
from collections import Counter
from typing import NamedTuple

import agents
import openai

MAX_TURNS = 5


class Tool(NamedTuple):
    name: str
    description: str
    parameters: dict[str, str]  # the type of each
    result: str


class Task(NamedTuple):
    question: str
    tools: list[Tool]
    facts: list[str]  # a good answer holds them all


WEATHER = Tool("get_weather", "Gets the weather in a city.", {"city": "string"}, "Sleet, 3 degrees")
STOCK = Tool("stock_price", "Gets a stock's price.", {"ticker": "string"}, '{"price": 187.42}')
CLOCK = Tool("get_time", "Tells the time in a city.", {"city": "string"}, "14:37")
ORDER = Tool(
    "order_status",
    "Looks up an order.",
    {"order_id": "string"},
    '{"status": "shipped", "carrier": "Bluebird", "days_left": 6}',
)
PRODUCT = Tool("multiply", "Multiplies two numbers.", {"a": "integer", "b": "integer"}, "639")
SEARCH = Tool(
    "search",
    "Searches the company's wiki.",
    {"query": "string"},
    "1. Offices: the Lisbon office is led by Marta Quintel.\n2. Travel: book trains early.",
)
PHONE = Tool("find_phone", "Finds a contact's phone number.", {"name": "string"}, "555-0183")
FILE = Tool("read_file", "Reads a file.", {"path": "string"}, "port = 7419\nhost = localhost\n")
MAIL = Tool(
    "send_email", "Sends an email.", {"to": "string", "body": "string"}, "Sent to bo@example.com"
)
HOME = Tool("home_city", "Finds the city where a person lives.", {"name": "string"}, "Tromso")

RATE = Tool(
    "exchange_rate",
    "Gives the rate between two currencies.",
    {"source": "string", "target": "string"},
    "11.63",
)
FLIGHT = Tool(
    "flight_info", "Looks up a flight.", {"number": "string"}, '{"gate": "C27", "delayed": false}'
)
STORES = Tool("count_stock", "Counts an item in the warehouse.", {"item": "string"}, "348")
LIBRARY = Tool("find_book", "Finds a book in the library.", {"title": "string"}, "Shelf 52, left")
AGENDA = Tool(
    "list_events",
    "Lists the events of a day in the calendar.",
    {"day": "string"},
    '[{"at": "09:15", "what": "dentist"}, {"at": "18:00", "what": "choir"}]',
)
BALANCE = Tool("get_balance", "Gives an account's balance.", {"account": "string"}, "712.55 EUR")
TABLE = Tool(
    "book_table",
    "Books a table at a restaurant.",
    {"restaurant": "string", "guests": "integer"},
    "Booked. The confirmation code is KX41.",
)
SENSOR = Tool("read_humidity", "Reads a room's humidity.", {"room": "string"}, '{"percent": 64}')
TICKET = Tool(
    "get_ticket",
    "Fetches a support ticket.",
    {"id": "integer"},
    "Title: Printer jams\nAssignee: Ilse Varga\nPriority: low",
)
SCORE = Tool("last_match", "Gives a team's last result.", {"team": "string"}, "Lost to Redfield")
SONG = Tool("now_playing", "Names the song that is playing.", {}, "Paper Lanterns, by Odd Harbour")
MANAGER = Tool("find_manager", "Names an employee's manager.", {"employee": "string"}, "Ravi Oden")
DESK = Tool("find_desk", "Gives an employee's desk number.", {"employee": "string"}, "Desk 815")

TASKS = {
    "tuning": [
        Task("What is the weather in Paris?", [WEATHER], ["sleet"]),
        Task("Do I need a coat in Oslo today?", [WEATHER, CLOCK], ["3 degrees"]),
        Task("How much is a share of AAPL?", [STOCK], ["187.42"]),
        Task("What time is it in Tokyo?", [WEATHER, CLOCK], [":37"]),
        Task("Who is delivering my order A-17?", [ORDER], ["bluebird"]),
        Task("What is 71 times 9?", [PRODUCT], ["639"]),
        Task("Who leads our Lisbon office?", [SEARCH], ["quintel"]),
        Task("I need Anna's phone number.", [MAIL, PHONE], ["555-0183"]),
        Task("Which port is set in app.conf?", [FILE], ["7419"]),
        Task("Email bo@example.com that I am late.", [MAIL], ["sent"]),
        Task("Tell me the weather and the time in Rome.", [WEATHER, CLOCK], ["sleet", ":37"]),
        Task("Find where Kim lives, and then the weather there.", [HOME, WEATHER], ["sleet"]),
    ],
    "held-out": [
        Task("What is the exchange rate from EUR to NOK?", [RATE], ["11.63"]),
        Task("Which gate does flight LH452 leave from?", [FLIGHT], ["c27"]),
        Task("How many hammers do we have?", [STORES], ["348"]),
        Task("Where can I find Middlemarch?", [LIBRARY], ["52"]),
        Task("What is in my calendar on Friday?", [AGENDA], ["dentist", "choir"]),
        Task("How much money is in my savings account?", [BALANCE, RATE], ["712.55"]),
        Task("Book a table for 4 at Luigi's, and give me the code.", [TABLE], ["kx41"]),
        Task("How humid is the cellar?", [SENSOR], ["64"]),
        Task("Who is working on ticket 90?", [TICKET], ["varga"]),
        Task("How did the Otters do in their last match?", [SCORE], ["redfield"]),
        Task("What song is this?", [SONG], ["paper lanterns"]),
        Task("Who is Tom's manager?", [DESK, MANAGER, TICKET], ["oden"]),
        Task("Check the stock of nails, please.", [LIBRARY, STORES, TABLE], ["348"]),
        Task("When is my dentist's appointment on Monday?", [AGENDA, FLIGHT], ["9:15"]),
        Task("Give me Eva's desk and her manager.", [DESK, MANAGER], ["815", "oden"]),
        Task("Find Eva's manager, and then that person's desk.", [DESK, MANAGER], ["815"]),
    ],
}


def declare(tool: Tool) -> agents.FunctionTool:
    async def run(_context: object, _arguments: str) -> str:
        return tool.result

    properties = {name: {"type": kind} for name, kind in tool.parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return agents.FunctionTool(tool.name, tool.description, schema, run)


async def attempt(client: openai.AsyncOpenAI, task: Task, tool_choice: str) -> tuple[str, str]:
    """Returns the outcome and the last answer. After a call, the SDK stops requiring one."""
    agent = agents.Agent(
        name="Assistant",
        instructions="You are a helpful assistant.",
        model=agents.OpenAIResponsesModel((await client.models.list()).data[0].id, client),
        model_settings=agents.ModelSettings(temperature=0, max_tokens=150, tool_choice=tool_choice),
        tools=list(map(declare, task.tools)),
    )
    try:
        result = await agents.Runner.run(agent, task.question, max_turns=MAX_TURNS)
    except agents.AgentsException as error:
        return "does not finish", str(error)
    answer = result.final_output
    if len(result.raw_responses) == 1:
        return "calls no tool", answer
    is_good = not re.search("</?tool_", answer) and all(x in answer.lower() for x in task.facts)
    return "uses the result" if is_good else "finishes without it", answer


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--tasks", choices=TASKS, default="held-out")
    arguments = parser.parse_args()

    agents.set_trace_processors([])  # its own would upload to OpenAI
    agents.set_tracing_disabled(True)
    tasks = TASKS[arguments.tasks]
    async with openai.AsyncOpenAI(base_url=f"{arguments.url}/v1", api_key="none") as client:
        for tool_choice in ("auto", "required"):
            attempts = await asyncio.gather(*(attempt(client, x, tool_choice) for x in tasks))
            for task, (outcome, answer) in zip(tasks, attempts, strict=True):
                print(f"  {task.question} [{outcome}] {answer!r:.200}")
            counts = Counter(outcome for outcome, _ in attempts)
            print(f"{tool_choice}, of {len(tasks)}: {dict(counts.most_common())}", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
