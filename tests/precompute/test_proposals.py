"""Concept proposals, from a loopback server and from tiny random models."""

import json
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from helpers import needs_torch
from PIL import Image

from cbm_jax.io.concepts import read_concepts
from cbm_jax.io.images import scan_images
from cbm_jax.precompute.proposals import endpoint, filters
from cbm_jax.precompute.proposals.asking import TEMPERATURE, Request
from cbm_jax.precompute.proposals.filters import (
    Likeness,
    Proposal,
    Reason,
    apply_filters,
    open_likeness,
)
from cbm_jax.precompute.proposals.replies import Reply, read_reply

KEY = "made-up-key-0123456789"


def completion(text, finish="stop"):
    return 200, {"choices": [{"message": {"content": text}, "finish_reason": finish}]}


class Handler(BaseHTTPRequestHandler):
    """Follows the server's script, and then lists two parts of the class that is asked about."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append({"path": self.path, "key": self.headers["Authorization"], **body})
        name = body["messages"][-1]["content"].split('"')[1]
        script = self.server.script
        step = script.pop(0) if script else completion(f"- {name} head\n- {name} tail")
        if step == "silence":
            self.server.over.wait()
        if step in ("silence", "hang up"):
            return
        status, content, *headers = step
        payload = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        for header in {"Content-Length": len(payload), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(payload)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CBM_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv(endpoint.KEY_VARIABLE, raising=False)
    monkeypatch.setattr(endpoint, "TRIES", 3)
    monkeypatch.setattr(endpoint, "FIRST_WAIT_SECONDS", 0)
    (tmp_path / "classes.txt").write_text("ant\nbee\n")
    return tmp_path


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.seen, server.over = [], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.over.set()
        server.shutdown()


@pytest.fixture
def propose(cbm, server):
    """One question a class, in order. The options that are given replace these defaults."""

    def call(*options, classes="classes.txt", status=0):
        model = ["--endpoint", server.url, "--model", "m", "--text-encoder", "none"]
        plan = ["--questions", "features", "--samples", 1, "--parallel", 1, "--out", "c.json"]
        pairs = zip((model + plan)[::2], (model + plan)[1::2], strict=True)
        defaults = [word for pair in pairs if pair[0] not in options for word in pair]
        return cbm("concepts", "propose", classes, *defaults, *options, status=status)

    return call


def written(folder):
    return read_concepts(folder / "c.json").classes


PLAIN = {"ant": ["ant head", "ant tail"], "bee": ["bee head", "bee tail"]}


@pytest.mark.parametrize(
    ("text", "concepts"),
    [
        ("- fins\r\n* gills\n• scales\n-tail", ["fins", "gills", "scales", "tail"]),
        ("Sure! Here:\n\n1. **fins**.\n2) 3D eyes\n\nHope it helps", ["fins", "3D eyes"]),
        ("- **Body:**\n  - long, thin legs\n- 2.5 m wings", ["long, thin legs", "2.5 m wings"]),
        ('- "fins",\n- “gills.”', ["fins", "gills"]),
        ("fins\n4 legs\nI-beam", ["fins", "4 legs", "I-beam"]),
        ("Here you are: fins, gills, and scales.", ["fins", "gills", "scales"]),
        ("- red, white, blue flag", ["red, white, blue flag"]),
        ("A tench is a fish of ponds, lakes, and rivers.", []),
        ('```json\n["fins", "a \\"bill\\""]\n```', ["fins", 'a "bill"']),
        ('{"features": ["fins", "ri\\u1e0dā"]}', ["fins", "riḍā"]),
        ("<think>\n- hmm\n</think>\n- fins", ["fins"]),
        ("I'm sorry, but no, I cannot", []),
        ("", []),
        ("-\n- \n1.", []),
    ],
)
def test_replies_are_read(text, concepts):
    assert read_reply(Reply(text)).concepts == concepts


@pytest.mark.parametrize(
    ("text", "concepts", "unfinished"),
    [
        ("- fins\n- gre", ["fins"], ["gre"]),
        ("- fins\n- gills\n", ["fins", "gills"], []),
        ("fins, gills, gre", ["fins", "gills"], ["gre"]),
        ('["fins", "gre', ["fins"], ["gre"]),
        ("<think>\n- hmm\n- so", [], []),
    ],
)
def test_a_cut_off_reply_loses_only_its_last_item(text, concepts, unfinished):
    items = read_reply(Reply(text, cut_off=True))
    assert (items.concepts, items.unfinished) == (concepts, unfinished)


def test_filters_on_planted_angles():
    angles = {"ant": 0, "bee": 180, "emmet": 20, "wing": 70, "Wings": 80, "winglet": 88, "leg": 130}

    def embed(texts):
        radians = np.radians([angles[text] for text in texts])
        return np.stack([np.cos(radians), np.sin(radians)], axis=1)

    lists = {
        "01.ant": ["An Ant", "emmet", "wing", "leg", "eight ch"],
        "bee": ["Wings", "winglet", "a leg"],
    }
    left = apply_filters(Proposal(lists, []), 7, Likeness(embed, 0.9, np.cos(np.radians(11))))
    assert left.lists == {"01.ant": ["wing", "leg"], "bee": ["winglet", "leg"]}
    assert {drop.text: (drop.reason, drop.like) for drop in left.dropped} == {
        "eight ch": (Reason.LONG, None),
        "An Ant": (Reason.LIKE_CLASS, "ant"),
        "emmet": (Reason.LIKE_CLASS, "ant"),
        "Wings": (Reason.LIKE_CONCEPT, "winglet"),
    }


def test_what_is_left_is_apart_and_stands_for_all_that_went(monkeypatch):
    monkeypatch.setattr(filters, "_ROWS_AT_ONCE", 16)
    rows = np.random.default_rng(0).normal(size=(101, 4))
    texts = ["class", *(f"c{i}" for i in range(100))]
    vector = dict(zip(texts, rows / np.linalg.norm(rows, axis=1, keepdims=True), strict=True))
    judge = Likeness(lambda texts: np.array([vector[text] for text in texts]), 0.8, 0.9)
    lists, dropped = apply_filters(Proposal({"class": texts[1:]}, []), 30, judge)
    kept = lists["class"]
    assert sorted(kept + [drop.text for drop in dropped]) == sorted(texts[1:])
    assert all(vector[a] @ vector[b] < 0.9 for a in kept for b in kept if a != b)
    assert all(vector[a] @ vector["class"] < 0.8 for a in kept)
    assert {drop.reason for drop in dropped} == {Reason.LIKE_CLASS, Reason.LIKE_CONCEPT}
    for text, reason, like, similarity in dropped:
        assert similarity == pytest.approx(vector[text] @ vector[like])
        assert similarity >= 0.8 if reason is Reason.LIKE_CLASS else similarity >= 0.9
        assert like in [*kept, "class"]


def test_the_papers_similarity_blends_two_cosines(monkeypatch):
    pairs = {"sentence": [[2, 0], [3, 4]], "open_cli": [[0, 0, 5], [0, 12, 5]]}
    monkeypatch.setattr(filters, "_open", lambda name, _: lambda _: np.array(pairs[name[:8]]))
    embed, *cutoffs = open_likeness("paper", None, 0.7, None)
    a, b = embed(["a", "b"])
    assert a @ b == pytest.approx(0.25 * 3 / 5 + 0.75 * 5 / 13)
    assert cutoffs == [0.85, 0.7]


def test_an_image_folder_gets_the_lists_that_a_run_looks_for(propose, server, folder):
    for name in ("01.Red_ant", "02.Bee"):
        (folder / "photos" / name).mkdir(parents=True)
        for i in range(5):
            Image.new("RGB", (4, 4), (i, len(name), 0)).save(folder / "photos" / name / f"{i}.png")
    every = ["--questions", "features,surroundings,categories", "--samples", 2, "--parallel", 4]
    propose(*every, "--subject", "insects", classes="photos")
    vocabulary = read_concepts(folder / "c.json").vocabulary(scan_images(folder / "photos").classes)
    assert vocabulary == (
        ["Red ant head", "Red ant tail", "Bee head", "Bee tail"],
        [[0, 1], [2, 3]],
    )
    questions = [request["messages"][-1]["content"] for request in server.seen]
    assert (len(questions), len(set(questions))) == (12, 6)
    assert all("insects" in question for question in questions)
    assert {(r["path"], r["key"]) for r in server.seen} == {("/v1/chat/completions", None)}


def test_all_that_is_dropped_is_shown(propose, server, folder):
    long = "a narrow waist between thorax and abdomen"
    text = f"Here you go:\n1. [red] legs\n2. A bee\n3. {long}\n4. feel"
    server.script += [completion(text, "length"), completion(None)]
    _, out, err = propose()
    assert written(folder) == {"ant": ["[red] legs"], "bee": []}
    order = ["not a list", "Here you go", "cut off", "feel", "too long", long, "a class", "A bee"]
    assert sorted(order, key=out.index) == order
    assert "Cut off: 1 of 2" in err
    assert "No list in 1 of 2 replies, about 'bee'" in err
    assert "no concept for 'bee'" in err


def test_nothing_is_written_if_nothing_is_left(propose, server, folder):
    server.script += [completion(""), completion("- ant")]
    assert "No concept is left" in propose(status=2).err
    assert not (folder / "c.json").exists()


def test_nothing_is_asked_twice(propose, server, folder):
    server.script += [completion("- ant head\n- ant tail"), *[(500, "")] * 3]
    assert "After 3 tries" in propose(status=2).err
    for options, requests in [
        ([], 1),
        (["--max-length", 20], 0),
        (["--samples", 2], 2),
        (["--model", "other"], 2),
    ]:
        server.seen.clear()
        propose("--overwrite", *options)
        assert (len(server.seen), written(folder)) == (requests, PLAIN)


@pytest.mark.parametrize("reply", [completion(" "), completion("- ant", "content_filter")])
def test_an_empty_or_filtered_reply_is_asked_again(propose, server, folder, reply):
    server.script.append(reply)
    assert "No list in 1 of 2" in propose().err
    propose("--overwrite")
    assert (len(server.seen), written(folder)) == (3, PLAIN)


def test_a_key_does_not_leave_the_machine_unencrypted(propose, server, monkeypatch):
    monkeypatch.setenv(endpoint.KEY_VARIABLE, KEY)
    monkeypatch.setattr(endpoint, "_is_loopback", lambda host: False)
    assert "unencrypted" in propose(status=2).err
    assert not server.seen


def test_codes_are_asked_about_only_with_a_subject(propose, server, folder):
    (folder / "classes.txt").write_text("A380\nB747\n")
    assert "--subject" in propose(status=2).err
    propose("--subject", "airliners")
    assert len(server.seen) == 2


def test_a_damaged_reply_is_asked_again(propose, server, folder):
    propose()
    next((folder / "cache" / "replies").iterdir()).write_text("{")
    assert "is damaged" in propose("--overwrite").err
    assert (len(server.seen), written(folder)) == (3, PLAIN)


@pytest.mark.parametrize(
    "trouble",
    [
        (429, {"error": {"message": "slow down"}}, ("Retry-After", "0")),
        (503, "<html>busy</html>"),
        (200, '{"choices": [{"mess'),
        (200, {"choices": []}),
        (200, "{", ("Content-Length", 99)),
        "hang up",
        "silence",
    ],
    ids=str,
)
def test_passing_trouble_is_tried_again(propose, server, folder, trouble):
    server.script.append(trouble)
    assert "Trying again" in propose("--timeout", 1).err
    assert written(folder) == PLAIN


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((401, {"error": "who?"}), "401 (who?). Set CBM_JAX_API_KEY"),
        ((404, {"error": {"message": "no such model"}}), "(no such model). Check --model"),
        ((200, "<html>Welcome</html>"), "usually ends in /v1"),
        ((307, "", ("Location", "/v2")), "redirects to /v2"),
        ((429, "", ("Retry-After", "3600")), "asks for 3,600 s"),
    ],
)
def test_lasting_trouble_stops_at_once(propose, server, answer, message):
    server.script.append(answer)
    assert message in propose(status=2).err
    assert len(server.seen) == 1


def test_a_server_that_has_gone(propose, server):
    server.shutdown()
    server.server_close()
    assert "Cannot reach" in propose(status=2).err


def test_retry_after_may_be_a_date():
    in_an_hour = formatdate(time.time() + 3600, usegmt=True)
    assert endpoint.seconds_to_wait(in_an_hour) == pytest.approx(3600, abs=60)
    assert endpoint.seconds_to_wait("soon") == 0


def test_parameters_that_a_model_refuses_are_left_out(propose, server, folder):
    for field in ("max_tokens", "temperature"):
        server.script.append((400, {"error": {"param": field, "code": "unsupported_parameter"}}))
    propose()
    assert set(server.seen[-1]) == {"path", "key", "model", "messages", "max_completion_tokens"}
    assert (len(server.seen), written(folder)) == (4, PLAIN)


def test_the_key_is_sent_but_never_kept_or_printed(propose, server, folder, monkeypatch):
    monkeypatch.setenv(endpoint.KEY_VARIABLE, KEY)
    server.script += [completion(f"- {KEY}"), (500, KEY), (401, {"error": f"bad key {KEY}"})]
    outcomes = [propose(status=2), propose()]
    assert {request["key"] for request in server.seen} == {f"Bearer {KEY}"}
    assert "bad key [key]" in outcomes[0].err
    assert KEY not in str(outcomes)
    assert not any(KEY in file.read_text() for file in folder.rglob("*.json"))


def test_a_file_is_replaced_only_when_asked(propose, server, folder):
    (folder / "c.json").write_text("mine")
    assert "--overwrite" in propose(status=2).err
    assert "not replaced" in propose("--overwrite", status=2).err
    assert ((folder / "c.json").read_text(), server.seen) == ("mine", [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out", "c.csv"], "ends in .json"),
        (["--endpoint", "v1"], "of the form"),
        (["--model", ""], "needs --model"),
        (["--questions", "smell"], "not 'smell'"),
        (["--text-encoder", "mine", "--class-cutoff", 0.8], "Cut-offs depend on the text encoder"),
        (["--class-cutoff", 0.8], "compares nothing"),
    ],
)
def test_mistakes_show_before_anything_is_asked(propose, server, options, message):
    assert message in propose(*options, status=2).err
    assert server.seen == []


def test_a_password_in_the_address_is_refused_unprinted(propose, server):
    err = propose("--endpoint", server.url.replace("//", f"//me:{KEY}@"), status=2).err
    assert "no user or password" in err
    assert KEY not in err


def test_odd_class_lists(propose, folder):
    (folder / "classes.txt").write_text("\n")
    assert "holds no names" in propose(status=2).err
    (folder / "classes.txt").write_text("n01\nn02\nn01\n")
    propose("--subject", "pumps")
    assert list(written(folder)) == ["n01", "n02"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A folder with a chat model and a sentence model, whose tokens are letters."""
    import torch
    import transformers as tf
    from tiny_models import LETTERS, SMALL, save

    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("models")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS, *(f"##{c}" for c in LETTERS)]
    tokenizer = tf.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    sizes = {"vocab_size": len(words), **SMALL}
    save(path / "sentence", tf.BertModel(tf.BertConfig(**sizes)), tokenizer)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    config = tf.LlamaConfig(eos_token_id=[3, 4], **sizes)
    save(path / "chat", tf.LlamaForCausalLM(config), tokenizer)
    return path


@needs_torch
def test_local_models_run_once(cbm, tiny, folder, monkeypatch):
    models = ["--model", tiny / "chat", "--text-encoder", tiny / "sentence", "--device", "cpu"]
    limits = ["--class-cutoff", 1, "--concept-cutoff", 1, "--max-tokens", 20]
    command = ["concepts", "propose", "classes.txt", *models, *limits, "--out"]
    cbm(*command, "c.json")
    assert all(written(folder).values())
    monkeypatch.delattr("cbm_jax.precompute.proposals.torch_models.ChatModel")
    cbm(*command, "again.json")
    assert (folder / "again.json").read_text() == (folder / "c.json").read_text()


@needs_torch
def test_a_reply_does_not_depend_on_its_batch(tiny):
    from cbm_jax.precompute.proposals.torch_models import ChatModel

    model = ChatModel(str(tiny / "chat"), "cpu")
    requests = [Request([{"role": "user", "content": "ab " * n}], 0, 16) for n in range(1, 9)]
    replies = model.complete(requests)
    assert replies == [model.complete([request])[0] for request in requests]
    assert {reply.cut_off for reply in replies} == {True, False}


@needs_torch
def test_tokens_are_drawn_from_the_tempered_nucleus():
    import torch

    from cbm_jax.precompute.proposals.torch_models import Sampler

    scores = TEMPERATURE * torch.tensor([0.6, 0.35, 0.05]).log().expand(4000, 3)
    drawn = Sampler(range(4000))(None, scores).argmax(dim=1)
    shares = np.bincount(drawn, minlength=3) / 4000
    np.testing.assert_allclose(shares, [0.6 / 0.95, 0.35 / 0.95, 0], atol=0.025)


@needs_torch
def test_padding_does_not_enter_a_sentences_embedding(tiny):
    embed = open_likeness(str(tiny / "sentence"), 1, 1, "cpu").embed
    np.testing.assert_allclose(embed(["ant", "a far longer text"])[:1], embed(["ant"]), atol=1e-5)


@needs_torch
@pytest.mark.parametrize(
    ("model", "tokens", "message"),
    [("sentence", 9, "no chat template"), ("gone", 9, "Cannot load"), ("chat", 9999, "too few")],
)
def test_local_models_that_will_not_do(cbm, tiny, model, tokens, message):
    options = ["--model", tiny / model, "--max-tokens", tokens, "--text-encoder", "none"]
    command = ["concepts", "propose", "classes.txt", "--out", "c.json"]
    assert message in cbm(*command, *options, status=2).err
