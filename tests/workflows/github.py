"""Stand-ins for GitHub: its API on localhost, a local git remote, and a runner for a workflow's steps."""

import fnmatch
import json
import os
import re
import shutil
import subprocess
import tempfile
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlencode, urlsplit

import yaml

ROOT = Path(__file__).parents[2]
REPOSITORY = "team/model"
ACTION = "OWNER/pytest-mlx@main"
TOKEN = "dummy-token"
BOT = "github-actions[bot]"
_PAGE = 2  # comments or jobs, so that a few are enough to need paging
_NOT_INHERITED = ("GH_", "GITHUB_", "VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT")


def load(path):
    return yaml.safe_load((ROOT / path).read_text())


class Api(ThreadingHTTPServer):
    """Open pull requests, the comments of number 7, and the jobs of each run."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.pulls, self.comments, self.may_write, self.is_down = [], [], False, False
        self.jobs, self.may_list_jobs = [], False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add_comment(self, author, body):
        self.comments.append({"id": 100 + len(self.comments), "user": {"login": author}, "body": body})

    def add_job(self, event, name, conclusion=None):
        number = 1000 + len(self.jobs)
        run = {"run_id": event.context["run_id"], "run_attempt": event.context["run_attempt"]}
        started = datetime.fromtimestamp(number, UTC).isoformat()
        self.jobs.append({"id": number, "name": name, "started_at": started, "conclusion": conclusion, **run})
        return self.jobs[-1]


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        api, url = self.server, urlsplit(self.path)
        route = f"{self.command} {url.path.removeprefix(f'/repos/{REPOSITORY}')}"
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}").get("body", "")
        if api.is_down or TOKEN not in self.headers.get("Authorization", ""):
            return self.reply(503 if api.is_down else 401, {"message": "No"})
        if route == "GET /pulls":
            return self.reply(200, [pull for pull in api.pulls if pull["head"]["label"] == query["head"]])
        if route == "GET /issues/7/comments":
            return self.reply(200, *self.page(api.comments, url, query))
        if (found := re.fullmatch(r"GET /actions/runs/(\d+)/jobs", route)) and api.may_list_jobs:
            jobs = [job for job in api.jobs if job["run_id"] == int(found[1])]
            if query.get("filter") != "all":
                jobs = [job for job in jobs if job["run_attempt"] == jobs[-1]["run_attempt"]]
            jobs, link = self.page(jobs, url, query)
            return self.reply(200, {"jobs": jobs}, link)
        if found or not api.may_write:
            return self.reply(403, {"message": "Resource not accessible by integration"})
        if api.pulls[0]["locked"]:
            return self.reply(403, {"message": "Unable to create comment because issue is locked."})
        if len(body) > 65536:
            return self.reply(422, {"message": "Body is too long"})
        if route == "POST /issues/7/comments":
            api.add_comment(BOT, body)
            return self.reply(201, api.comments[-1])
        for comment in api.comments:
            if route == f"PATCH /issues/comments/{comment['id']}":
                comment["body"] = body
                return self.reply(200, comment)
        return self.reply(404, {"message": "Not Found"})

    do_GET = do_POST = do_PATCH = answer

    def page(self, items, url, query):
        """Return the page that was asked for, and the link to the next."""
        number = int(query.get("page", 1))
        following = f"http://{self.server.host}{url.path}?{urlencode(query | {'page': number + 1})}"
        link = f'<{following}>; rel="next"' if number * _PAGE < len(items) else ""
        return items[(number - 1) * _PAGE : number * _PAGE], link

    def reply(self, status, content, link=""):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Link", link)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *arguments):
        pass


class _Literal(str):
    """GitHub compares strings without regard to case."""

    def __eq__(self, other):
        return self.lower() == str(other).lower()


def evaluate(expression, context):
    """Evaluate as much of GitHub's expression language as the workflows use."""

    def look_up(path):
        value = context
        for name in path.split("."):
            value = value.get(name, "") if isinstance(value, dict) else ""
        return value

    def translate(found):
        words = {"&&": " and ", "||": " or ", "!": " not ", "format": "str.format"}
        words |= {"always()": "True", "cancelled()": str(context["job"]["status"] == "cancelled")}
        return f"text({found[0]})" if found[0][0] == "'" else words.get(found[0]) or f"look_up({found[0]!r})"

    tokens = r"'[^']*'|&&|\|\||!(?!=)|[a-z]+\(\)|[a-z][\w.-]*"
    return eval(f"({re.sub(tokens, translate, expression)})", {"look_up": look_up, "text": _Literal})


def expand(value, context):
    def text(value):
        return str(value).lower() if isinstance(value, bool) else str(value)

    return re.sub(
        r"\$\{\{(.*?)\}\}", lambda found: text(evaluate(found[1], context)), text(value), flags=re.S
    )


def holds(condition, context):
    return bool(evaluate(condition.removeprefix("${{").removesuffix("}}"), context))


class Job:
    """Runs one job. `failed` has the names of the steps that failed; the install steps run only if asked.

    `caller` is the job that calls this workflow, if it is a reusable one. `ends` gives steps, by name, an
    outcome in place of running: "success", "failure", or "cancelled", as when the job is out of time.
    """

    def __init__(
        self, project, workflow, name, event, inputs=None, install=False, runner=None, caller="", ends=None
    ):
        self.project, self.event, self.inputs, self.install = project, event, inputs or {}, install
        self.ends = ends or {}
        self.temp = Path(tempfile.mkdtemp(dir=project.folder))
        self.workspace, self.failed, self.log = self.temp / "workspace", [], ""
        self.workspace.mkdir()
        job, api = workflow["jobs"][name], project.api
        permissions = job.get("permissions", workflow["permissions"])
        api.may_write = permissions.get("pull-requests") == "write" and not event.is_read_only
        api.may_list_jobs = "actions" in permissions
        title = name + (f" ({runner['index']})" if runner else "")
        listed = api.add_job(event, f"{caller} / {title}" if caller else title)
        github = {"job": name, "token": TOKEN, "repository": REPOSITORY, **event.context}
        self.context = {
            "github": github,
            "job": {"check_run_id": listed["id"], "status": "success"},
            "runner": {"temp": self.temp},
            "strategy": {"job-index": (runner or {}).get("index", 0)},
            "matrix": {"runner": runner},
        }
        self.environ = {
            **{key: value for key, value in os.environ.items() if not key.startswith(_NOT_INHERITED)},
            **workflow.get("env", {}),
            **{f"GITHUB_{key.upper()}": str(value) for key, value in github.items() if key != "event"},
            "PYTHONPATH": "" if install else os.pathsep.join([str(self.workspace / "src"), str(ROOT)]),
            "RUNNER_TEMP": str(self.temp),
            "GITHUB_ACTIONS": "true",
            "GITHUB_ACTION_PATH": str(ROOT),
            "GITHUB_API_URL": f"http://{api.host}",
            "GITHUB_SERVER_URL": project.folder.as_uri(),
            "GITHUB_STEP_SUMMARY": str(self.temp / "summary.md"),
            # gh talks to the stand-in and to nothing else.
            "GH_HOST": api.host,
            "GH_CONFIG_DIR": str(self.temp / "gh"),
            "GH_NO_UPDATE_NOTIFIER": "1",
            "GH_TELEMETRY": "false",
            "no_proxy": f"127.0.0.1,{os.environ.get('no_proxy', '')}",
        }
        del self.environ["GITHUB_TOKEN"]  # a step has it only if it asks
        self.ran = "if" not in job or holds(job["if"], self.context)
        if self.ran:
            self._run_steps(job["steps"], self.context)
        listed["conclusion"] = self.context["job"]["status"] if self.ran else "skipped"
        print(self.log)

    @property
    def summary(self):
        return (self.temp / "summary.md").read_text(encoding="utf-8")

    def _run_steps(self, steps, context):
        """A step that asks for no status runs only if those before it, in its own list, succeeded."""
        context, earlier = {**context, "steps": {}}, len(self.failed)
        for step in steps:
            condition, failures = step.get("if", "'yes'"), len(self.failed)
            asks = "cancelled()" in condition or "always()" in condition
            if (failures > earlier and not asks) or not holds(condition, context):
                continue
            given = {key: expand(value, context) for key, value in step.get("with", {}).items()}
            outputs = self._use(step["uses"], given) if "uses" in step else self._run(step, context)
            outcome = "success" if len(self.failed) == failures else "failure"
            context["steps"][step.get("id")] = {"outputs": outputs, "outcome": outcome}
        return context

    def _end(self, step, status):
        if status != "success":
            self.failed.append(step["name"])
            self.context["job"]["status"] = status

    def _use(self, action, given):
        artifacts = self.project.artifacts(given.get("run-id", self.event.context["run_id"]))
        if action == ACTION:
            definition = load("action.yml")
            inputs = {
                key: expand(spec["default"], self.context) for key, spec in definition["inputs"].items()
            }
            context = {**self.context, "inputs": inputs | given | self.inputs}
            context = self._run_steps(definition["runs"]["steps"], context)
            return {key: expand(spec["value"], context) for key, spec in definition["outputs"].items()}
        if "checkout" in action:
            self.project.check_out(self.event.context["sha"], self.workspace, given.get("fetch-depth", 1))
        elif "upload-artifact" in action and (path := Path(given["path"])).exists():
            folder = artifacts / given["name"]
            if given.get("overwrite") == "true":
                shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()  # GitHub refuses a name that is taken
            shutil.copytree(path, folder, dirs_exist_ok=True) if path.is_dir() else shutil.copy(path, folder)
        elif "download-artifact" in action:
            names = fnmatch.filter(os.listdir(artifacts), given["pattern"])  # noqa: PTH208
            for name in names:
                shutil.copytree(artifacts / name, Path(given["path"], name if len(names) > 1 else ""))
        return {}

    def _run(self, step, context):
        if step["name"] in self.ends:
            self._end(step, self.ends[step["name"]])
            return {}
        if step["name"].startswith("Install") and not self.install:
            return {}
        own = {key: expand(value, context) for key, value in step.get("env", {}).items()}
        own["GH_ENTERPRISE_TOKEN"] = own.get("GH_TOKEN", "")  # gh's name for it on any other host
        files = {name: self.temp / name for name in ("GITHUB_OUTPUT", "GITHUB_PATH")}
        for file in files.values():
            file.write_text("")
        done = subprocess.run(
            ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]],
            cwd=self.workspace / expand(step.get("working-directory", "."), context),
            env=self.environ | own | files,
            capture_output=True,
            text=True,
        )
        self.log += done.stdout + done.stderr
        if done.returncode and expand(step.get("continue-on-error", False), context) == "false":
            self._end(step, "failure")
        self.environ["PATH"] = os.pathsep.join(
            [*files["GITHUB_PATH"].read_text().split(), self.environ["PATH"]]
        )
        return dict(line.split("=", 1) for line in files["GITHUB_OUTPUT"].read_text().splitlines())
