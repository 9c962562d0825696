"""A minimal Tk chat: python examples/tk_chat.py [MODEL]. Enter sends, and Escape stops."""

import sys
import tkinter
from tkinter import ttk
from tkinter.scrolledtext import ScrolledText

import stoker
from stoker.tk import Bridge, Job

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class TkChatWindow(ttk.Frame):
    """The chat window: a transcript, an input line and a status line."""

    def __init__(self, root: tkinter.Misc, client: stoker.Client, model: str) -> None:
        super().__init__(root, padding=8)
        self.log = ScrolledText(self, width=64, wrap="word", state="disabled", font="TkTextFont")
        self.log.tag_configure("question", foreground="#b4501e")
        self.entry = ttk.Entry(self)
        self.status = ttk.Label(self, text="Starting…", wraplength=600)
        self.status.pack(side="bottom", fill="x")
        self.entry.pack(side="bottom", fill="x", pady=6)
        self.log.pack(fill="both", expand=True)
        self.entry.bind("<Return>", lambda _: self.send())
        self.entry.bind("<Escape>", lambda _: self.job and self.job.stop())
        self.entry.focus()

        self.conversation = client.conversation(overflow="slide")
        self.job: Job | None = None
        self.bridge = Bridge(self, client)
        self.bridge.worker_lost.connect(lambda: self.show_status("The worker is restarting…"))
        self.bridge.worker_back.connect(lambda: self.show_status("The worker is back"))
        load = self.bridge.load(model)
        load.progress.connect(lambda report: self.show_status(report.text))
        load.finished.connect(lambda _: self.show_status("Ready"))
        load.failed.connect(lambda error: self.show_status(str(error)))

    def send(self) -> None:
        if self.job or not (question := self.entry.get().strip()):
            return
        self.entry.delete(0, "end")
        self.write(f"{question}\n", "question")
        self.job = self.bridge.chat(self.conversation, question)
        self.job.text.connect(self.write)
        self.job.finished.connect(lambda _: self.end_turn("Ready"))
        self.job.failed.connect(lambda error: self.end_turn(str(error)))

    def end_turn(self, status: str) -> None:
        self.job = None
        self.write("\n\n")
        self.show_status(status)

    def write(self, text: str, tag: str = "") -> None:
        self.log.configure(state="normal")
        self.log.insert("end", text, tag)
        self.log.configure(state="disabled")
        self.log.see("end")

    def show_status(self, status: str) -> None:
        self.status.configure(text=status)


if __name__ == "__main__":
    with stoker.spawn() as client:
        root = tkinter.Tk()
        root.title("Stoker")
        window = TkChatWindow(root, client, sys.argv[1] if sys.argv[1:] else MODEL)
        window.pack(fill="both", expand=True)
        root.mainloop()
