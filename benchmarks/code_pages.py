# ruff: noqa: RUF001
"""How often a small table is read rightly, refused or garbled, by its encoding: python benchmarks/code_pages.py"""

import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from kitlib import UserError
from kitlib.data.tables import read_table

TABLES = 100  # for each list of labels
# Model-written labels.
WESTERN = {
    "French": "pâquerette,rosé,œillet,chêne,érable,hêtre,mélèze,châtaignier,bénin,malin,côté gauche,été",
    "German": "Gänseblümchen,Löwenzahn,Größe,Straße,Käfer,Möwe,Bär,Hund,Katze,grün,weiß,Äpfel",
    "Spanish": "pequeño,niño,árbol,camión,melón,piña,limón,perro,gato,pájaro,cigüeña,océano",
    "Portuguese": "maçã,limão,coração,avião,cão,pássaro,pêssego,gato,construção,não,três",
    "Nordic": "blåbær,rødkløver,løvetann,bjørn,ørn,hund,får,älg,räv,kärpänen,jää,päivänkakkara",
    "Italian": "città,caffè,perché,più,cane,gatto,però",
    "symbols": "5 €,20 °C,10 µm,±2,l’eau,“ok”,a – b,m²,normal,other,½ full",
}
OTHERS = {
    "gbk": "玫瑰,菊花,苹果,香蕉,橙子,猫,狗,鸟,正常,肺炎,汽车,飞机,向日葵,蒲公英,良性,恶性",
    "cp1251": "кошка,собака,Роза,Лилия,птица,норма,пневмония,да,нет,яблоко,груша,Машина,самолёт,дуб,ель,кот",
    "koi8_r": "кошка,собака,Роза,Лилия,птица,норма,да,нет,яблоко,дуб",
    "shift_jis": "猫,犬,ねこ,いぬ,りんご,バナナ,正常,肺炎,桜,車",
    "euc_kr": "고양이,개,사과,바나나,정상,폐렴,장미,자동차",
    "big5": "玫瑰,菊花,蘋果,香蕉,貓,狗,正常,肺炎,汽車",
}


def table(draw, words):
    """Its text, and its column of labels, of which at least one is not ASCII."""
    labels = [""]
    while "".join(labels).isascii():
        classes = draw.sample(words.split(","), draw.choice([2, 2, 3, 5]))
        labels = draw.choices(classes, k=draw.choice([4, 12, 40, 300, 3000]))
    id = draw.choice(["{0}", "img_{0}.jpg", "{1:016x}", "train/ISIC_{0:07}.jpg"])
    heading, more = draw.choice([("", ""), ("", ""), (",age,site", ",47,upper arm")])
    rows = [f"{id.format(row, draw.getrandbits(64))},{label}{more}" for row, label in enumerate(labels)]
    return "\r\n".join([f"id,label{heading}", *rows, ""]), labels


def outcome(path, content, labels):
    path.write_bytes(content)
    try:
        return "read" if read_table(path)["label"].tolist() == labels else "garbled"
    except UserError:
        return "refused"


def main():
    draw, counts = random.Random(7), {}
    with tempfile.TemporaryDirectory() as folder:
        for code_page, words in [*(("cp1252", words) for words in WESTERN.values()), *OTHERS.items()]:
            for _ in range(TABLES):
                text, labels = table(draw, words)
                for encoding in code_page, "utf-8", "utf-16":
                    found = outcome(Path(folder, "train.csv"), text.encode(encoding), labels)
                    counts.setdefault(encoding, Counter())[found] += 1
    print("| encoding | read | refused | garbled |\n|---|---|---|---|")
    for encoding, own in counts.items():
        print(f"| {encoding} | {own['read']} | {own['refused']} | {own['garbled']} |")


if __name__ == "__main__":
    main()
