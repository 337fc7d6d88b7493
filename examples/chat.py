"""A chat in the terminal. The cache is kept between turns, so the model reads only what is new.

pip install "ferrule[generate]"
python examples/chat.py FOLDER [--system TEXT] [--temperature T]

docs/generation.md says how to get such a folder. Ctrl-C stops an answer, and Ctrl-D ends the chat.
"""

import argparse
import sys

import ferrule
from ferrule.text import Chat, printable


def main() -> None:
    parser = argparse.ArgumentParser(description="Chat with a language model, one message a line.")
    parser.add_argument("folder")
    parser.add_argument("--system", help="a system message")
    parser.add_argument("--temperature", type=float, help="without it, the likeliest token is chosen")
    parser.add_argument("--max-tokens", type=int, default=512, help="for each answer")
    args = parser.parse_args()

    chat = Chat(ferrule.Generator(args.folder), system=args.system)
    while True:
        try:
            message = input("> " if sys.stdin.isatty() else "")
        except (EOFError, KeyboardInterrupt):
            return
        try:
            for piece in chat.reply(message, args.max_tokens, temperature=args.temperature):
                print(printable(piece), end="", flush=True)
        except KeyboardInterrupt:
            pass  # the answer stays in the chat as far as it got
        except ferrule.LimitExceededError as error:
            sys.exit(f"the chat is too long for this model: {error}")
        print(flush=True)
        print(f"[{len(chat.sequence)} tokens so far]", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except ferrule.Error as error:
        sys.exit(f"error: {error}")
