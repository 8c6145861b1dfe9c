"""The built-in App in real Chromium, under a minimal host."""

from gateway.proxy.stages.policy.apps import BUILT_IN_APPS

HOST = """html => new Promise(ready => {
  const frame = document.createElement("iframe");
  window.responses = {};
  window.post = message => frame.contentWindow.postMessage({jsonrpc: "2.0", ...message}, "*");
  addEventListener("message", ({data}) => {
    if (data.method === "ui/initialize") post({id: data.id, result: {hostContext: {theme: "dark"}}});
    if (data.method === "ui/notifications/initialized") ready();
    if (!data.method) responses[data.id] = data;
  });
  Object.assign(frame, {sandbox: "allow-scripts", srcdoc: html, width: 600, height: 700});
  document.body.append(frame);
})"""
MARKUP = '<img src="missing" onerror="document.body.remove()"><b>bold</b>'


async def test_forms(page):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    await page.evaluate(HOST, BUILT_IN_APPS["approval"].read_text())
    app = page.frame_locator("iframe")

    async def ask(number, message, properties, required=()):
        params = {"message": message, "requestedSchema": {"properties": properties, "required": list(required)}}
        await page.evaluate("m => post(m)", {"id": number, "method": "elicitation/create", "params": params})

    async def response(number):
        return await (await page.wait_for_function(f"responses[{number}]")).json_value()

    async def refused_for(problem):
        await app.get_by_role("button", name="Accept").click()
        await app.get_by_role("alert").get_by_text(problem).wait_for()

    properties = {
        "name": {"type": "string", "minLength": 2},
        "count": {"type": "integer", "maximum": 5},
        "ratio": {"type": "number", "default": 0.5},
        "sure": {"type": "boolean"},
        "region": {"type": "string", "oneOf": [{"const": "eu", "title": "Europe"}, {"const": "us", "title": "US"}]},
        "size": {"type": "string", "enum": ["s", "l"], "enumNames": ["Small", "Large"], "default": "l"},
        "tags": {"type": "array", "items": {"anyOf": [{"const": "a", "title": "Alpha"}]}, "minItems": 1},
        "comment": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    }
    await ask(0, "Every kind of field", properties, ["name", "tags"])
    await refused_for("name: this is required")
    await app.get_by_label("name").fill("Ada")
    await app.get_by_label("count").fill("6")
    await refused_for("count: the most is 5")
    await app.get_by_label("count").fill("0")
    await app.get_by_label("ratio").fill("")
    await refused_for("ratio: this is required")
    await app.get_by_label("ratio").fill("0.5")
    await refused_for("tags: choose at least 1")
    await app.get_by_label("Alpha").check()
    await app.get_by_label("region").select_option("Europe")
    await app.get_by_label("name").press("Enter")
    await page.evaluate("post({id: 9, method: 'ping'})")
    await response(9)
    assert await page.evaluate("Object.keys(responses)") == ["9"]
    await app.get_by_role("button", name="Accept").click()
    content = {"name": "Ada", "count": 0, "ratio": 0.5, "sure": False, "region": "eu", "size": "l", "tags": ["a"]}
    assert (await response(0))["result"] == {"action": "accept", "content": content}

    await ask(1, MARKUP, {"a": {"type": "string", "title": MARKUP, "description": MARKUP, "enum": [MARKUP]}})
    await app.get_by_role("heading", name=MARKUP).wait_for()
    assert await app.locator("main img, main b").count() == 0
    await app.get_by_role("button", name="Decline").click()
    assert (await response(1))["result"] == {"action": "decline"}

    properties = {
        "notes": {"type": "string", "default": "one\r\ntwo"},
        "hosts": {"type": "array", "items": {"type": "string"}},
        "size": {"$ref": "#/properties/colours/items"},
        "colours": {"type": "array", "items": {"type": "string", "enum": ["red"]}},
        "amount": {"type": "number"},
        "moment": {"type": "string", "format": "date-time"},
    }
    await ask(3, "Harder fields", properties, ["colours"])
    await app.get_by_label("amount").press_sequentially("50-")
    await app.get_by_label("moment").fill("2026-02-30T09:30")
    await refused_for("amount: enter a number")
    assert await app.locator(".field .problem:not(:empty)").count() == 3
    for label, value in {"hosts": "a\nb", "amount": "50", "moment": "2026-01-31T09:30"}.items():
        await app.get_by_label(label).fill(value)
    await app.get_by_role("checkbox").check()
    await app.get_by_role("button", name="Accept").click()
    content = {"notes": "one\r\ntwo", "hosts": ["a", "b"], "colours": ["red"], "amount": 50}
    assert (await response(3))["result"]["content"] == content | {"moment": "2026-01-31T09:30:00Z"}

    # The App itself notes whether Accept works at the moment when the next question appears.
    await page.frames[1].evaluate("addEventListener('message', () => (window.wasOff = byId('accept').disabled))")
    await ask(4, "Next", {})
    await app.get_by_role("heading", name="Next").wait_for()
    assert await page.frames[1].evaluate("wasOff") is True

    await ask(2, "Not a flat form", {"nested": {"type": "object"}})
    assert (await response(2))["error"]["code"] == -32602
    assert requests == []
