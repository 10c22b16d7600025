import subprocess
import sys
from pathlib import Path

import facts
import pytest
from served import serving

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "headers",
    [{"Host": "rebound.example"}, {"Origin": "https://other.example"}, {"Origin": "null"}],
)
def test_another_sites_pages_are_refused(server, headers):
    server("POST", "", 403, json={"name": "theirs"}, headers=headers)
    server("POST", "", 201, json={"name": "ours"}, headers={"Origin": server.url})


def test_any_address_but_loopback_needs_keys(cli):
    assert "needs API keys" in cli.error("serve", "--host", "0.0.0.0", "--port", "0")


def test_no_route_gives_one_key_anothers_memory(cli, home, tiny_folder):
    secrets = [cli.json("keys", "add", label)["key"] for label in ("ann", "bob")]
    assert not any(secret.lower().encode() in facts.bytes_under(home) for secret in secrets)
    with serving(home, tiny_folder) as anyone:
        ann, bob = map(anyone.using, secrets)
        ann("POST", "", 201, json={"name": "ann.diary"})
        ann("POST", "/ann.diary/sources", json={"text": "补给船的船长是白鹭。"})
        file = ann("GET", "/ann.diary/files")["files"][0]["id"]
        ids = {"job": 1, "source": 1, "file": file, "statement": "1"}

        def tried(client, name):
            body = {
                "model": name,
                "prompt": "A",
                "input": "A",
                "messages": [{"role": "user", "content": "A"}],
            }
            for route, methods in anyone.http.get("/openapi.json").json()["paths"].items():
                if (
                    "{" in route or route.endswith(("completions", "responses", "embeddings"))
                ) and "{id}" not in route:
                    path = route.format(name=name, model=name, **ids)
                    sent = (
                        {"files": {"file": b"A text."}}
                        if route.endswith("files")
                        else {"json": {"text": "A text."} if route.endswith("sources") else body}
                    )
                    for method in methods:
                        reply = client.http.request(method, path, params={"q": "船长"}, **sent)
                        yield reply.status_code, reply.text.replace(name, "NAME")

        assert list(tried(bob, "ann.diary")) == list(tried(bob, "ann.other"))
        assert [status for status, _ in tried(bob, "ann.diary")] == [404] * 20
        assert {status for status, _ in tried(anyone, "ann.diary")} == {401}
        bob("POST", "", 403, json={"name": "ann.diary"})
        assert not any(
            "diary" in bob.http.get(route).text
            for route in ("/v1/models", "/v1/memories", "/metrics", "/page/session")
        )
        assert len(ann("GET", "/ann.diary/jobs")["jobs"]) == 1

        for label in ("ann", "bob"):
            cli("keys", "rm", label)
        ann("GET", "", 401)
        assert anyone.http.get("/health").json() == {"status": "ok"}


def test_schemathesis_finds_no_server_error(server, tiny_folder):
    """With a real memory's name often enough to get past the 404s."""
    Path("schemathesis.toml").write_text(
        """
        [dictionaries.names]
        values = ["notes"]
        [parameters]
        "path.name" = { dictionary = "names", probability = 0.8 }
        "body.model" = { dictionary = "names", probability = 0.8 }
        """
    )
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += [
        "--checks=not_a_server_error",
        "--max-examples=25",
        "--seed=0",
        "--request-timeout=120",
    ]
    command += [
        "--phases=coverage,fuzzing",
        "--suppress-health-check=all",
        "--exclude-name=DELETE /v1/memories/{name}",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr


def test_a_chats_kv_cache_is_reused_for_its_key_its_user_and_its_memory(cli, home, tiny_folder):
    secrets = [cli.json("keys", "add", label, "--memory", "*")["key"] for label in ("ann", "bob")]
    with serving(home, tiny_folder) as server:
        ann, bob = map(server.using, secrets)
        for name in ("notes", "other"):
            ann("POST", "", json={"name": name})

        def reused(client, memory, **options):
            usage = client.chat(memory, "Who kept it?", "She did.", "Why?", **options).usage
            return usage.prompt_tokens_details.cached_tokens

        ann.chat("notes", "Who kept it?")
        assert [reused(bob, "notes"), reused(ann, "other"), reused(ann, "notes", user="x")] == [
            0
        ] * 3
        assert reused(ann, "notes") > 0
