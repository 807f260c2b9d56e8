// Tick every row at once. The pages work without this.
const all = document.getElementById("bb-all");
if (all) {
  all.hidden = false;
  all.addEventListener("change", () => {
    for (const box of document.getElementsByName("_selected_action")) box.checked = all.checked;
  });
}
