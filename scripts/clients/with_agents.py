"""LangChain, LlamaIndex and openai, each given only a base URL and a name. See check-agents."""

import json
import os
import sys
from typing import Literal

import openai
from langchain.agents import create_agent
from langchain_core.exceptions import ContextOverflowError
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from llama_index.core import PromptTemplate
from llama_index.llms.openai_like import OpenAILike
from pydantic import BaseModel, Field

URL, WEATHER, SUNNY, ANSWER = f"{sys.argv[1]}/v1", *sys.argv[2:]
FACT = "Zoë is 31 years old and lives in Rome. Give her name, her age and her city."
os.environ["OPENAI_API_KEY"] = "unused"


class Person(BaseModel):
    """A person."""

    name: str = Field(max_length=20)
    age: int = Field(ge=0, le=120)
    city: Literal["Rome", "Zürich"]


@tool
def weather(city: Literal["Rome", "Zürich"]) -> str:
    """Tells the weather in a city."""
    return SUNNY


def show(call, result, right):
    print(f"{call}: {result!r:.150}")
    if not right:
        sys.exit(f"{call} is wrong")


def with_langchain():
    chat, caller = (ChatOpenAI(base_url=URL, model=name) for name in ("chat", "caller"))
    for method in ("json_schema", "function_calling"):
        person = chat.with_structured_output(Person, method=method).invoke(FACT)
        show(f"with_structured_output by {method}", person, isinstance(person, Person))
    calls = chat.bind_tools([weather], tool_choice="any").invoke(WEATHER).tool_calls
    show("bind_tools, required", calls, [call["name"] for call in calls] == ["weather"])
    in_items = ChatOpenAI(base_url=URL, model="caller", use_responses_api=True)
    for route, model in (("chat", caller), ("responses", in_items)):
        first, *chunks = model.bind_tools([weather]).stream(WEATHER)
        for reply in (model.bind_tools([weather]).invoke(WEATHER), sum(chunks, first)):
            cities = [call["args"]["city"] for call in reply.tool_calls]
            show(f"bind_tools by {route}", cities, cities == ["Zürich", "Rome"])
        said = create_agent(model, [weather]).invoke({"messages": [WEATHER]})["messages"]
        show(f"create_agent by {route}", [each.text for each in said], said[-1].text == ANSWER)
    state = create_agent(chat, response_format=Person).invoke({"messages": [FACT]})
    person = state["structured_response"]
    show("create_agent with a response_format", person, isinstance(person, Person))
    try:
        error = chat.invoke("hay " * 100_000)
    except ContextOverflowError as raised:
        error = raised
    show("a prompt past the context", error, isinstance(error, ContextOverflowError))


def with_llama_index():
    # It cannot look up what a model of another name than OpenAI's can do.
    llm = OpenAILike(api_base=URL, model="chat", is_chat_model=True, is_function_calling_model=True)
    for by_schema in (False, True):
        llm.should_use_structured_outputs = by_schema
        person = llm.structured_predict(Person, PromptTemplate("{fact}"), fact=FACT)
        show(f"structured_predict, {by_schema=}", person, isinstance(person, Person))


def with_openai():
    client, messages = openai.OpenAI(base_url=URL), [{"role": "user", "content": FACT}]
    asked = {"model": "chat", "response_format": Person}
    person = client.chat.completions.parse(**asked, messages=messages).choices[0].message.parsed
    show("parse", person, isinstance(person, Person))
    with client.chat.completions.stream(**asked, messages=messages) as stream:
        message = stream.get_final_completion().choices[0].message
    show("stream", message.parsed, isinstance(message.parsed, Person))
    for sent in (message, json.loads(message.model_dump_json())):
        usage = client.chat.completions.parse(**asked, messages=[*messages, sent, *messages]).usage
        show("its reply, sent back", usage, usage.prompt_tokens_details.cached_tokens > 0)
    person = client.responses.parse(model="chat", input=FACT, text_format=Person).output_parsed
    show("responses.parse", person, isinstance(person, Person))
    with client.responses.stream(model="chat", input=FACT, text_format=Person) as stream:
        person = stream.get_final_response().output_parsed
    show("responses.stream", person, isinstance(person, Person))


with_openai()
with_langchain()
with_llama_index()
