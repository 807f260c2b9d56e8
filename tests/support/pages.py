"""Read the control room's HTML."""

import re
from html import unescape

HOSTILE = '=1+1 <b>x</b> [red]"\\{}'


def rows(response):
    """Return the overview's breakers, and the link of each."""
    found = re.findall(r'class="bb-name"><a href="(.*?)">(.*?)</a>', response.text)
    return {unescape(name): unescape(url) for url, name in found}


def link(response, text):
    return unescape(re.search(rf'href="([^"]*)">{text}</a>', response.text)[1])


def hidden(response, name):
    return re.findall(rf'name="{name}"[^>]* value="(.*?)"', response.text)[-1]


def words(response):
    return " ".join(unescape(re.sub("<.*?>", "", response.text, flags=re.S)).split())
