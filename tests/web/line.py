"""The line between a browser and `vendimia review`: a proxy that serves it below a path, and that can fail."""

import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from tests import bench

PREFIX = "/team/labels"
UP, DOWN, DEAF = "up", "down", "deaf"  # when it is deaf, the server gets each request, and its reply is lost


class Line:
    """Its address stays, whichever server is behind it. It starts no run, and only counts the requests for one."""

    def __init__(self, workspace, name):
        self.workspace, self.name, self.state, self.runs = workspace, name, UP, 0
        self._servers, line = contextlib.ExitStack(), self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                with contextlib.suppress(OSError, http.client.HTTPException):
                    line._forward(self)

            do_POST = do_GET

            def log_message(self, *args):
                pass

        self._proxy = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._proxy.socket.listen(64)
        self.url = f"http://127.0.0.1:{self._proxy.server_port}{PREFIX}/"

    def __enter__(self):
        threading.Thread(target=self._proxy.serve_forever, args=(0.02,), daemon=True).start()
        self.start_server()
        return self

    def __exit__(self, *error):
        self._proxy.shutdown()
        self._proxy.server_close()
        self._servers.close()

    def start_server(self):
        self.server = self._servers.enter_context(bench.serving(self.workspace, "review", self.name))

    def kill_server(self):
        self.server.kill()
        self._servers.close()

    def _forward(self, request):
        body, state = request.rfile.read(int(request.headers.get("Content-Length", 0))), self.state
        if not request.path.startswith(f"{PREFIX}/"):
            return request.send_error(404)
        if is_run := request.command == "POST" and request.path.endswith("/api/run"):
            self.runs += 1
        if is_run or state == DOWN:
            return None
        with contextlib.closing(http.client.HTTPConnection(urlsplit(self.server.url).netloc)) as server:
            server.request(request.command, request.path.removeprefix(PREFIX), body, dict(request.headers))
            reply = server.getresponse()
            content = reply.read()
        if state == DEAF:
            return None
        request.send_response_only(reply.status)
        for header in reply.getheaders():
            request.send_header(*header)
        request.end_headers()
        return request.wfile.write(content)
