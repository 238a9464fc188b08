from metashuffle_plugin.cli import app

app(prog_name="metashuffle")
