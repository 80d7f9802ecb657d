"""Defines the flags of the server's settings, which `serve`, `batch` and `audit` share."""

from lockstep.cli.options import Flag

SERVER_FLAGS = {
    "host": Flag(str, "ADDRESS", "Default: 127.0.0.1, which only this machine reaches."),
    "port": Flag(int, "N", "Default: 8000. 0 takes a free one.", "--port -p"),
    "stream_bind": Flag(
        str, "ENDPOINT", "Also serve tokens over ZeroMQ, at tcp://HOST:PORT or ipc://PATH."
    ),
    "api_key": Flag(
        str, "KEY", "Needed for all but health and /ui. Also read from LOCKSTEP_API_KEY."
    ),
    "no_api_key": Flag(bool, None, "Serve other machines even though there is no key."),
    "served_model_name": Flag(
        list[str], "NAME", "What clients call the model. May be repeated. Default: MODEL."
    ),
    "cors_allow_origin": Flag(list[str], "ORIGIN", "Let pages from there call. May be repeated."),
    "log_prompts": Flag(bool, None, "Log the body of each request."),
    "record": Flag(str, "DIR", "Keep requests and answers there, for `lockstep audit`."),
    "admin": Flag(
        list[str], "DIR", "Let clients load weights and adapters from under there. May be repeated."
    ),
    "drain_timeout": Flag(
        int, "SECONDS", "How long requests may go on after SIGTERM. Default: 90."
    ),
    "step_timeout": Flag(
        int, "SECONDS", "The engine is restarted if a step takes longer. Default: 600."
    ),
    "ray": Flag(str, "ADDRESS", "Run the engine on Ray Serve: HOST:PORT, auto or local."),
    "replicas": Flag(int, "N", "Engines on Ray. Default: 1."),
    "default_seed": Flag(int, "N", "For requests that name no seed. Default: a random one each."),
    "store": Flag(str, "FILE", "Keep stored responses in this SQLite file. Default: in memory."),
    "store_size": Flag(
        str,
        "SIZE",
        "In memory, the oldest responses go beyond it; default: 256MiB. "
        "A file refuses new ones; default: no limit.",
    ),
}
LIMIT_FLAGS = {
    "max_body_size": Flag(str, "SIZE", "Default: 16MiB."),
    "max_tokenize_size": Flag(
        str,
        "SIZE",
        "The body of PUT /tokenize. Default: 256MiB, or --max-body-size if that is given.",
    ),
    "max_text_length": Flag(
        int, "N", "Characters in one text. Default: 1000000, or 8 for each token of the context."
    ),
    "max_json_depth": Flag(int, "N", "Default: 64."),
    "max_prompts": Flag(int, "N", "In one request. Default: 2048."),
    "max_n": Flag(int, "N", "Choices for one prompt: n and best_of. Default: 128."),
    "max_beam_width": Flag(int, "N", "Default: 32."),
    "max_stop_strings": Flag(int, "N", "Default: 64."),
    "max_alternatives": Flag(int, "N", "Top logprobs for each token. Default: 20."),
    "max_input_tokens": Flag(int, "N", "In one prompt. Default: the context."),
    "max_queue": Flag(int, "N", "Unfinished answers at which to refuse with 429. Default: 4096."),
    "max_connections": Flag(int, "N", "Over HTTP, and again on the stream. Default: 8192."),
    "request_memory": Flag(
        str,
        "SIZE",
        "For all requests together. Default: 512MiB or 2KiB for each token of the context, "
        "up to a quarter of the free memory.",
    ),
}
# Those that apply to one line of a file.
LINE_LIMIT_FLAGS = {
    name: flag
    for name, flag in LIMIT_FLAGS.items()
    if name not in ("max_tokenize_size", "max_queue", "max_connections", "request_memory")
}
