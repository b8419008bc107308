"""A Hub on loopback, with just the routes that an upload and a download use."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_secret_for_the_test"
COMMIT = "a" * 40


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.private, self.commits, self.refuses_commits = {}, {}, [], False
        self.download_error, self.credentials = None, set()
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def route(self):
        hub, parts = self.server, self.path.split("?")[0].strip("/").split("/")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.credentials.add(self.headers.get("Authorization"))
        if parts[2:3] == ["resolve"]:
            if hub.download_error:
                return self.answer({}, hub.download_error)
            data = hub.repos.get("/".join(parts[:2]), {}).get("/".join(parts[4:]))
            if data is None:
                return self.answer({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)
            return self.answer(data, ETag=hashlib.sha1(data).hexdigest(), X_Repo_Commit=COMMIT)
        if parts[1] == "validate-yaml":
            return self.answer({})
        if parts[1] == "models" and self.command == "GET":
            return self.answer({"id": "/".join(parts[2:4]), "sha": COMMIT})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.answer({"error": "Invalid token"}, 401)
        if parts[1] == "whoami-v2":
            return self.answer({"name": "user", "auth": {"accessToken": {"role": "write"}}})
        if parts[1] == "repos":
            request = json.loads(body)
            repo = f"user/{request['name']}"
            hub.repos.setdefault(repo, {})
            hub.private.setdefault(repo, request.get("private") or request.get("visibility") == "private")
            return self.answer({"url": f"{hub.url}/{repo}"})
        repo = "/".join(parts[2:4])
        if parts[4] == "preupload":
            return self.answer(
                {
                    "files": [
                        {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False}
                        for f in json.loads(body)["files"]
                    ]
                }
            )
        if hub.refuses_commits:
            return self.answer({"error": "Storage is full"}, 403)
        lines = [json.loads(line) for line in body.splitlines()]
        hub.repos[repo] |= {
            line["value"]["path"]: base64.b64decode(line["value"]["content"]) for line in lines if line["key"] == "file"
        }
        hub.commits.append(lines[0]["value"]["summary"])
        return self.answer({"commitUrl": f"{hub.url}/{repo}/commit/{COMMIT}", "commitOid": COMMIT})

    do_GET = do_HEAD = do_POST = route
