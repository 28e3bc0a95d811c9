"""Takes tensorflow_model_server's flags and config file, and like it listens on every interface. It loads nothing."""

import argparse
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("port", "rest_api_port", "model_config_file", "model_config_file_poll_wait_seconds"):
    parser.add_argument(f"--{flag}", required=True)
flags = parser.parse_args()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        config = Path(flags.model_config_file).read_text()
        folder = Path(re.search(r'base_path: "(.*)"', config)[1])
        asked = re.search(r"/versions/(\d+)", self.path)
        listed = [each for each in re.findall(r"versions: (\d+)", config) if not asked or asked[1] == each]
        states = [
            {"version": each, "state": "AVAILABLE"} for each in listed if (folder / each / "saved_model.pb").exists()
        ]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"model_version_status": states, "stand_in": True}).encode())


ThreadingHTTPServer(("", int(flags.rest_api_port)), Handler).serve_forever()
