"""The commands. Every `opdock` command imports these, so each loads the runtime when called."""

from opdock_llm.commands.measuring import bench, diff, plan, profile
from opdock_llm.commands.perplexity import perplexity
from opdock_llm.commands.quantizing import quantize
from opdock_llm.commands.running import run
from opdock_llm.commands.serving import serve

COMMANDS = run, serve, plan, bench, profile, diff, quantize, perplexity
